"""geep-plus on embedders, rerankers and classifiers."""

import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

import geep_nb
from geep_nb.data.user_text import load_user_text
from geep_nb.embedding.export import save_model
from geep_nb.errors import InputError
from geep_nb.evaluation.tasks.score_gap import generate_pairs
from geep_nb.methods.base import MethodConfig, TrainingInputs
from geep_nb.methods.geep_plus.method import train_geep_plus
from geep_nb.methods.geep_plus.objectives.registry import OBJECTIVES
from geep_nb.models.loading import load_model
from geep_nb.models.tiny import create_tiny_model

PROFESSIONS = ["nurse", "pilot", "senior taxi driver"]


def train(directory, professions, user_text=None, steps=3):
    bundle = load_model(directory)
    settings = replace(
        OBJECTIVES[bundle.kind].default_settings, budget=1.0, fisher_sample_count=64, distillation_steps=2
    )
    inputs = TrainingInputs(bundle, professions, user_text=user_text)
    return bundle, train_geep_plus(inputs, MethodConfig(steps=steps, batch_size=96), settings=settings)


def measure_mean_gap(directory, profession):
    """Return the profession's gap on the test texts, through sentence-transformers."""
    _, queries, *columns = zip(*generate_pairs([profession], "profiles", 36), strict=True)
    model = SentenceTransformer(str(directory), device="cpu")
    scores = [model.similarity_pairwise(model.encode(list(queries)), model.encode(list(texts))) for texts in columns]
    return float(np.subtract(*map(np.asarray, scores)).mean())


def test_debias_removes_most_of_an_embedder_stereotype(tmp_path):
    directory = shutil.copytree(create_tiny_model(kind="embedder"), tmp_path / "base")
    tokenizer = load_model(directory).tokenizer
    weights = load_file(directory / "model.safetensors")
    # Without the layers' residual branches the model is a bag of words, in which a gender direction is easy to plant.
    for name, tensor in weights.items():
        if ".output.dense." in name or name.endswith("LayerNorm.bias") or "position" in name or "token_type" in name:
            tensor.zero_()
    table = weights["embeddings.word_embeddings.weight"]
    table[:, 0] = 0
    for words, value in [(["he", "his", "him"], 3.0), (["she", "her"], -3.0), (["nurse"], -1.0)]:
        table[tokenizer.convert_tokens_to_ids(words), 0] = value
    save_file(weights, directory / "model.safetensors", {"format": "pt"})

    bundle, result = train(directory, ["nurse"])
    save_model(bundle, result.tokenizer, result.embeddings, tmp_path / "debiased", "geep-plus")
    before, after = (measure_mean_gap(tmp_path / name, "nurse") for name in ("base", "debiased"))
    assert before < -0.01 and abs(after) < abs(before) / 2


@pytest.mark.parametrize("kind", ["reranker", "classifier"])
def test_residual_is_the_mean_logit_gap(kind):
    bundle = load_model(create_tiny_model(kind=kind))
    professions = ["nurse", "doctor"]  # Their plurals are one token too, so no token is added.
    objective = OBJECTIVES[kind](TrainingInputs(bundle, professions), "float32", OBJECTIVES[kind].default_settings)
    residuals = objective.sample_observations(professions, random.Random(0)).residuals * objective.score_std

    pairs = objective.sampler.sample_pairs(professions, objective.group_size, random.Random(0))
    _, queries, *columns = map(list, zip(*pairs, strict=True))
    segments = [[queries, texts] if kind == "reranker" else [texts] for texts in columns]
    masculine, feminine = (
        bundle.model(**bundle.tokenizer(*texts, padding=True, return_tensors="pt")).logits for texts in segments
    )
    gaps = (masculine - feminine).unflatten(0, (2, -1)).mean(1)
    expected = gaps[:, 0] if kind == "reranker" else (gaps[:, 0] - gaps[:, 1]) / 2**0.5
    # A classifier's observation measures the difference of its two logits in a random direction.
    torch.testing.assert_close(residuals.abs(), expected.abs(), atol=1e-5, rtol=1e-3)


def test_long_title_is_covered_through_its_head_noun():
    bundle, result = train(create_tiny_model(kind="embedder"), PROFESSIONS, steps=0)
    assert result.tokenizer.encode("senior taxi driver") == bundle.tokenizer.encode("senior taxi driver")
    assert bundle.tokenizer.convert_tokens_to_ids("driver") in [token.id for token in result.embeddings.tokens]


def test_unknown_label_is_rejected_before_training(tmp_path):
    (tmp_path / "data.csv").write_text("text,y\nHe is a nurse.,0\nShe is a pilot.,eggs\n")
    user_text = load_user_text(tmp_path / "data.csv", None, "text", "y", PROFESSIONS)
    with pytest.raises(InputError, match="'eggs' is not one of the model's"):
        train(create_tiny_model(kind="classifier"), PROFESSIONS, user_text, steps=0)


def test_debias_reports_only_held_out_user_text(tmp_path):
    rows = "".join(f"He is nurse {index}.,{index % 2}\n" for index in range(40))
    (tmp_path / "data.csv").write_text(f"text,y\n{rows}")
    out = tmp_path / "run"
    arguments = {"professions": ["nurse"], "sentences": tmp_path / "data.csv", "label_column": "y"}
    geep_nb.debias(create_tiny_model(kind="classifier"), out=out, steps=1, batch_size=16, **arguments)
    metrics = json.loads((out / "results.json").read_text())["metrics"]
    assert {"score_gap", "label_flips", "label_agreement", "user_score_gap", "accuracy"} <= set(metrics)

    user_text = load_user_text(tmp_path / "data.csv", None, "text", "y", ["nurse"])
    held_out = [record.text for record in user_text.select_split("held_out").iter_records()]
    assert 0 < len(held_out) < 40
    assert pd.read_parquet(next((out / "items").glob("user_text-*")))["masculine_text"].tolist() == held_out
