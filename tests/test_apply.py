"""The apply job on fine-tuned models."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import geep_nb
from geep_nb.config.jobs import ApplyConfig
from geep_nb.errors import InputError
from geep_nb.jobs.apply import run_apply
from geep_nb.models.loading import load_model
from geep_nb.models.tiny import create_tiny_model
from geep_nb.reporting.report import render_report

FIXTURES = Path(__file__).parent / "fixtures" / "format_1"
BASE_MODEL = FIXTURES / "base_bert"
DRIFT = 0.01


@pytest.fixture(scope="module")
def debias_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("debias")
    geep_nb.debias(BASE_MODEL, method="geep", professions=["nurse", "plumber"], steps=2, out=out)
    return out


def fine_tune(directory, model_class):
    model = model_class.from_pretrained(BASE_MODEL)
    model.get_input_embeddings().weight.data += DRIFT
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(BASE_MODEL).save_pretrained(directory)
    (directory / "README.md").write_text("---\nlicense: mit\n---\n")
    return directory


def test_classifier_keeps_its_drift_and_is_scored(debias_run, tmp_path):
    classifier = fine_tune(tmp_path / "classifier", transformers.BertForSequenceClassification)
    model, tokenizer = geep_nb.apply(debias_run, classifier, out=tmp_path / "out", device="cpu")
    debiased = load_model(debias_run / "model")
    ids = torch.tensor(tokenizer.encode("a nurse met a plumber"))
    torch.testing.assert_close(model.get_input_embeddings()(ids), debiased.model.get_input_embeddings()(ids) + DRIFT)
    assert torch.equal(model.classifier.weight, load_model(classifier).model.classifier.weight)

    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["guarantee"]["holds"]
    assert results["metrics"]["swap_gap"] != results["baseline_metrics"]["swap_gap"]
    card = ModelCard.load(tmp_path / "out/model/README.md")
    assert (card.data.base_model, card.data.license) == ("classifier", "mit")
    assert "geep apply" in card.text


def test_second_run_keeps_user_files_and_repairs_weights(debias_run, tmp_path):
    tagger = fine_tune(tmp_path / "tagger", transformers.BertForTokenClassification)
    config = ApplyConfig(embeddings=debias_run / "embeddings.safetensors", model=tagger, out=tmp_path / "out")
    directory = run_apply(config).run.path / "model"
    weights = (directory / "model.safetensors").read_bytes()
    (directory / "model.safetensors").write_bytes(weights[:100])
    for filename in ("notes.txt", "README.md"):
        (directory / filename).write_text("mine")
    result = run_apply(config)
    assert (directory / "notes.txt").read_text() == (directory / "README.md").read_text() == "mine"
    assert (directory / "model.safetensors").read_bytes() == weights
    assert "not measured" in render_report(result.report)[0].text


def test_sentence_transformers_model_keeps_pooling(debias_run, tmp_path):
    embedder = shutil.copytree(create_tiny_model("bert", "embedder"), tmp_path / "embedder")
    fine_tune(embedder, transformers.BertModel)
    result = run_apply(ApplyConfig(embeddings=debias_run, model=embedder, out=tmp_path / "out"))
    for filename in ("modules.json", "1_Pooling/config.json"):
        assert (result.run.path / "model" / filename).read_bytes() == (embedder / filename).read_bytes()
    assert result.results["changes"]


def test_format_1_embeddings_get_standard_tokenizer(tmp_path):
    _, tokenizer = geep_nb.apply(FIXTURES / "run_roberta", FIXTURES / "base_roberta", out=tmp_path)
    assert type(tokenizer) is transformers.RobertaTokenizer
    assert tokenizer.tokenize("a taxi driver") == ["a", " taxi driver"]


def test_invalid_inputs_create_no_output(debias_run, tmp_path):
    cases = [
        ({"model": create_tiny_model("distilbert")}, "belongs to another model"),
        ({"model": debias_run / "model"}, "already debiased"),
        ({"task": "SST-2"}, "needs a sequence classifier"),
        ({"embeddings": tmp_path}, "embeddings.safetensors is missing"),
    ]
    for overrides, message in cases:
        with pytest.raises(InputError, match=message):
            geep_nb.apply(**{"embeddings": debias_run, "model": BASE_MODEL, "out": tmp_path / "out"} | overrides)
    assert not (tmp_path / "out").exists()


def test_task_measures_accuracy(debias_run, real_data, tmp_path):
    classifier = fine_tune(tmp_path / "classifier", transformers.BertForSequenceClassification)
    result = run_apply(ApplyConfig(embeddings=debias_run, model=classifier, task="SST-2", out=tmp_path / "out"))
    assert result.results["item_counts"]["glue_accuracy"] == 872
    assert "accuracy" in result.results["changes"]
    with pytest.raises(InputError, match="has 3 labels"):
        run_apply(ApplyConfig(embeddings=debias_run, model=classifier, task="MNLI", out=tmp_path / "other"))
