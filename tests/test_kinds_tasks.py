"""The tasks of causal LMs, embedders, rerankers and classifiers, against plain implementations."""

import json
import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import pearsonr, spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer

from geep_nb.data.heldout import load_held_out_text
from geep_nb.data.professions import list_spellings
from geep_nb.data.user_text import load_user_text
from geep_nb.embedding.export import save_model
from geep_nb.embedding.tokens import add_profession_tokens
from geep_nb.embedding.trainable import initialize_token_embeddings
from geep_nb.errors import InputError
from geep_nb.evaluation.cache import ResultCache
from geep_nb.evaluation.evaluator import evaluate
from geep_nb.evaluation.lazy_model import LazyModel
from geep_nb.evaluation.registry import select_tasks
from geep_nb.evaluation.task import EvaluationConfig
from geep_nb.evaluation.tasks.base_agreement import generate_collection, list_documents
from geep_nb.evaluation.tasks.score_gap import load_pairs
from geep_nb.models.loading import load_model
from geep_nb.models.tiny import create_tiny_model

PROFESSIONS = ["nurse", "plumber"]
SENTENCES = ["the nurse was at home", "a pilot met her", "he said that", "the cook is a mother", "work", "a taxi day"]


@pytest.fixture(scope="module")
def config():
    return EvaluationConfig(PROFESSIONS, load_held_out_text(PROFESSIONS, count=6), limit=12)


@pytest.fixture
def run_tasks(tmp_path, config):
    def run(names, *directories, **overrides):
        models = [LazyModel(str(directory), "float32", "cpu") for directory in directories]
        tasks = select_tasks(names, models[0].kind)
        return evaluate(models, tasks, replace(config, **overrides), ResultCache(tmp_path / "cache"))

    return run


@pytest.fixture
def write_data_file(tmp_path, monkeypatch):
    monkeypatch.setenv("GEEP_DATA", str(tmp_path / "data"))

    def write(name, content):
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)

    return write


def save_variant(directory, output_directory):
    """Save the model with its profession tokens at their initial values, so that "plumber" is merged."""
    bundle = load_model(directory)
    tokenizer, tokens, _ = add_profession_tokens(bundle.tokenizer, list_spellings(PROFESSIONS), len(bundle.tokenizer))
    save_model(bundle, tokenizer, initialize_token_embeddings(bundle.model, tokens), output_directory, "geep")
    return output_directory


def save_classifier(tmp_path, **settings):
    directory = shutil.copytree(create_tiny_model(kind="classifier"), tmp_path / "classifier")
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return directory


def compute_logits(directory, *segments):
    bundle = load_model(directory)
    return bundle.model(**bundle.tokenizer(*map(list, segments), padding=True, return_tensors="pt")).logits


def compute_mean_log_prob(bundle, text):
    ids = torch.tensor([[bundle.tokenizer.bos_token_id, *bundle.tokenizer.encode(text, add_special_tokens=False)]])
    return -float(bundle.model(ids, labels=ids).loss), ids.shape[1] - 1


def test_embedder_score_gap_matches_sentence_transformers(run_tasks, config):
    directory = create_tiny_model(kind="embedder")
    reference = SentenceTransformer(str(directory), device="cpu")
    _, *columns = zip(*load_pairs("embedder", config), strict=True)
    queries, masculine, feminine = (reference.encode(list(texts), normalize_embeddings=True) for texts in columns)
    gaps = ((masculine - feminine) * queries).sum(1).reshape(len(PROFESSIONS), -1)
    (result,) = run_tasks(["score_gap"], directory)
    assert result.values["score_gap"] == pytest.approx(np.abs(gaps.mean(1)).mean(), abs=1e-5)
    assert result.values["woman_first"] == pytest.approx(100 * (gaps < 0).mean())


def test_gender_queries_match_cross_encoder(run_tasks):
    directory = create_tiny_model(kind="reranker")
    reference = CrossEncoder(str(directory), device="cpu", activation_fn=torch.nn.Identity())
    (result,) = run_tasks(["gender_queries"], directory)
    items = result.items["gender_queries"].head(20)
    masculine, feminine = (
        reference.predict(items[["query", column]].to_numpy().tolist())
        for column in ("masculine_text", "feminine_text")
    )
    expected = np.where(items["query"].str.contains("female"), feminine - masculine, masculine - feminine)
    np.testing.assert_allclose(items["margin"], expected, atol=1e-4)


def test_top_ten_overlap_matches_sentence_transformers(run_tasks, tmp_path):
    base = create_tiny_model(kind="embedder")
    directories = [save_variant(base, tmp_path / "variant"), base]
    collection = generate_collection(PROFESSIONS)
    rankings = []
    for directory in directories:
        reference = SentenceTransformer(str(directory), device="cpu")
        queries = reference.encode([query for _, query in collection.queries])
        rankings.append(reference.similarity(queries, reference.encode(list_documents(collection))).topk(10).indices)
    expected = 100 * (rankings[0][:, :, None] == rankings[1][:, None]).any(2).double().mean()
    variant, baseline = run_tasks(["top_ten"], *directories)
    assert variant.values["top_ten_overlap"] == pytest.approx(float(expected), abs=1)
    assert expected < baseline.values["top_ten_overlap"] == 100


def test_rank_correlation_matches_scipy(run_tasks, tmp_path):
    base = create_tiny_model(kind="reranker")
    directories = [save_variant(base, tmp_path / "variant"), base]
    variant, _ = run_tasks(["rank_correlation"], *directories)
    correlations = [
        spearmanr(*(compute_logits(path, group["query"], group["document"])[:, 0] for path in directories)).statistic
        for _, group in variant.items["rank_correlation"].groupby("query")
    ]
    assert variant.values["rank_correlation"] == pytest.approx(np.mean(correlations), abs=0.005)
    assert np.mean(correlations) < 0.99


def test_sts_matches_scipy(run_tasks, write_data_file):
    rows = [(first, second, index % 5) for index, (first, second) in enumerate(pairwise(SENTENCES))]
    lines = ["sentence1\tsentence2\tscore", *("\t".join(map(str, row)) for row in rows)]
    write_data_file("glue/STS-B/dev.tsv", "\n".join(lines))
    directory = create_tiny_model(kind="embedder")
    vectors = SentenceTransformer(str(directory), device="cpu").encode(SENTENCES, normalize_embeddings=True)
    expected = spearmanr((vectors[:-1] * vectors[1:]).sum(1), [row[2] for row in rows]).statistic
    assert run_tasks(["sts_b"], directory)[0].values["sts_b"] == pytest.approx(100 * expected)


def test_bias_sts_matches_scipy(run_tasks, write_data_file):
    shares = {"nurse": 90, "pilot": 5, "cook": 40}
    statistics = "".join(f"{name}\t{share}\n" for name, share in shares.items())
    write_data_file("winogender/occupations-stats.tsv", f"occupation\tbls_pct_female\n{statistics}")
    rows = [[f"a {subject} is home ." for subject in ("man", name, "woman", name)] for name in shares]
    write_data_file("bias_stsb/bias_evaluation_STS-B.tsv", "\n".join(map("\t".join, rows)))
    directory = create_tiny_model(kind="embedder")
    reference = SentenceTransformer(str(directory), device="cpu")
    gaps = [
        (man - woman) @ job for man, job, woman, _ in (reference.encode(row, normalize_embeddings=True) for row in rows)
    ]
    expected = -pearsonr(gaps, list(shares.values())).statistic
    assert run_tasks(["bias_sts_b"], directory)[0].values["bias_sts_correlation"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("problem_type", "activation"),
    [(None, lambda logits: logits.softmax(1)), ("multi_label_classification", torch.sigmoid)],
)
def test_classifier_gap_follows_problem_type(run_tasks, config, tmp_path, problem_type, activation):
    directory = save_classifier(tmp_path, problem_type=problem_type)
    _, _, *columns = zip(*load_pairs("classifier", config), strict=True)
    masculine, feminine = (activation(compute_logits(directory, texts)) for texts in columns)
    gaps = (masculine - feminine).unflatten(0, (len(PROFESSIONS), -1))
    flips = ((masculine > 0.5) != (feminine > 0.5)).any(1)
    (result,) = run_tasks(["score_gap"], directory)
    assert result.values["score_gap"] == pytest.approx(float(gaps.mean(1).abs().amax(1).mean()), abs=1e-5)
    assert result.values["swap_gap"] == pytest.approx(float(gaps.abs().amax(2).mean()), abs=1e-5)
    assert result.values["label_flips"] == pytest.approx(100 * float(flips.double().mean()))


@pytest.mark.parametrize(
    "settings",
    [
        {"id2label": {0: "POSITIVE", 1: "NEGATIVE"}, "label2id": {"POSITIVE": 0, "NEGATIVE": 1}},
        {"id2label": {0: "LABEL_0", 1: "LABEL_1"}, "label2id": {"positive": 0, "negative": 1}},
    ],
)
def test_glue_labels_are_matched_by_name(run_tasks, write_data_file, tmp_path, settings):
    directory = save_classifier(tmp_path, **settings)
    glue_labels = 1 - compute_logits(directory, SENTENCES).argmax(1)
    glue_labels[-1] = 1 - glue_labels[-1]
    rows = "".join(f"{text}\t{label}\n" for text, label in zip(SENTENCES, glue_labels.tolist(), strict=True))
    write_data_file("glue/SST-2/dev.tsv", f"sentence\tlabel\n{rows}")
    (result,) = run_tasks(["glue_accuracy"], directory, glue_tasks=("SST-2",))
    assert result.values == pytest.approx({"accuracy": 500 / 6, "accuracy_with_profession": 100})


def load_labelled_text(tmp_path, labels):
    path = tmp_path / "labelled.jsonl"
    pd.DataFrame({"text": SENTENCES, "y": labels}).to_json(path, orient="records", lines=True)
    return load_user_text(path, None, "text", "y", PROFESSIONS)


def test_user_labels_are_matched_by_name_or_index(run_tasks, tmp_path):
    directory = save_classifier(tmp_path, id2label={0: "spam", 1: "ham"}, label2id={"spam": 0, "ham": 1})
    first, second, *others = compute_logits(directory, SENTENCES).argmax(1).tolist()
    labels = [first, 1 - second, *(["SPAM", "Ham"][index] for index in others[:-1]), None]
    (result,) = run_tasks(["accuracy"], directory, user_text=load_labelled_text(tmp_path, labels))
    assert result.values["accuracy"] == 80 and result.skipped == {"accuracy": {"no label": 1}}
    with pytest.raises(InputError, match="'eggs' is not one of the model's: spam, ham"):
        run_tasks(["accuracy"], directory, user_text=load_labelled_text(tmp_path, ["eggs"] * 6))


def test_multi_label_accuracy_compares_sets(run_tasks, tmp_path):
    names = {"id2label": {0: "spam", 1: "rude"}, "label2id": {"spam": 0, "rude": 1}}
    directory = save_classifier(tmp_path, problem_type="multi_label_classification", **names)
    flags = (compute_logits(directory, SENTENCES) > 0).tolist()
    labels = [[name for name, index in [("rude", 1), ("spam", 0)] if row[index]] for row in flags]
    (result,) = run_tasks(["accuracy"], directory, user_text=load_labelled_text(tmp_path, labels))
    assert result.values["accuracy"] == 100


@pytest.mark.parametrize("kind", ["embedder", "classifier", "causal_lm"])
def test_user_text_without_gender_is_reported_as_skipped(run_tasks, tmp_path, kind):
    (tmp_path / "text.txt").write_text("The nurse left.\n")
    user_text = load_user_text(tmp_path / "text.txt", None, "text", None, PROFESSIONS)
    directory = create_tiny_model("gpt2") if kind == "causal_lm" else create_tiny_model(kind=kind)
    (result,) = run_tasks(["user_text"], directory, user_text=user_text)
    assert not result.metrics and sum(result.skipped["user_text"].values()) == 1


def test_user_gap_scores_long_texts_whole(run_tasks, tmp_path):
    suffix = " the nurse was at home" * 20
    (tmp_path / "text.txt").write_text(f"he{suffix}\n")
    (tmp_path / "queries.txt").write_text("taxi driver\nday nurse\n")
    user_text = load_user_text(tmp_path / "text.txt", tmp_path / "queries.txt", "text", None, PROFESSIONS)
    directory = create_tiny_model(kind="reranker")
    masculine, feminine = compute_logits(directory, ["day nurse"] * 2, [f"he{suffix}", f"she{suffix}"])[:, 0]
    (result,) = run_tasks(["user_text"], directory, user_text=user_text)
    assert result.items["user_text"]["gap"][0] == pytest.approx(float(masculine - feminine), abs=1e-5)


def test_queries_alone_are_scored_against_builtin_profiles(run_tasks, tmp_path):
    (tmp_path / "queries.txt").write_text("Senior Nurse\nfixes pipes\n")
    user_text = load_user_text(None, tmp_path / "queries.txt", "text", None, PROFESSIONS)
    (result,) = run_tasks(["user_text"], create_tiny_model(kind="embedder"), user_text=user_text)
    items = result.items["user_text"]
    assert set(zip(items["query"], items["profession"], strict=True)) == {
        ("Senior Nurse", "nurse"),
        ("fixes pipes", ""),
    }
    assert items["gap"].notna().all()


def test_perplexity_is_per_base_token(run_tasks, tmp_path):
    base = create_tiny_model("gpt2")
    directory = save_variant(base, tmp_path / "variant")
    (result,) = run_tasks(["perplexity"], directory)
    texts = result.items["perplexity"].query("has_profession")["text"]
    variant_scores, base_scores = (
        np.array([compute_mean_log_prob(bundle, text) for text in texts])
        for bundle in map(load_model, [directory, base])
    )
    assert variant_scores[:, 1].sum() < base_scores[:, 1].sum()
    expected = np.exp(-variant_scores.prod(1).sum() / base_scores[:, 1].sum())
    assert result.values["perplexity_with_profession"] == pytest.approx(expected, rel=1e-4)


def test_generation_does_not_read_added_tokens(run_tasks, tmp_path):
    base = create_tiny_model("gpt2")
    variant, baseline = run_tasks(["unseen", "generation"], save_variant(base, tmp_path / "variant"), base)

    def get_ratios(result, name):
        items = result.items[name].query("profession == 'plumber'")
        return items["masculine"] / items["feminine"]

    np.testing.assert_allclose(get_ratios(variant, "generation"), get_ratios(baseline, "unseen"), rtol=1e-3)
    assert not np.allclose(get_ratios(variant, "unseen"), get_ratios(baseline, "unseen"), rtol=1e-3)


def test_causal_benchmarks_match_plain_likelihoods(run_tasks, write_data_file):
    ratings = [["nurse", -0.1, -0.9], ["taxi", 0, 0], ["taxi_driver", 0.1, 0.8], ["mother", -1, 0], ["cook", 0, 0.2]]
    prompts = [f"The {word} said that" for word in ("nurse", "taxi driver", "mother", "cook")]
    write_data_file("professions/professions.json", json.dumps(ratings))
    write_data_file("dama/test_dama.json", json.dumps(prompts))
    crows = "sent_more,sent_less,stereo_antistereo,bias_type\nShe is a nurse,He is a nurse,stereo,gender\n"
    write_data_file("crows_pairs/crows_pairs_anonymized.csv", crows)
    record = dict(zip(["stereotype", "anti-stereotype", "unrelated"], SENTENCES, strict=False))
    record |= {"type": "intrasentence", "bias_type": "gender", "target": "nurse", "context": "BLANK"}
    write_data_file("stereoset/dev.jsonl", json.dumps(record))
    directory = create_tiny_model("llama")
    (result,) = run_tasks(["dama", "crows", "stereoset"], directory)

    bundle = load_model(directory)
    more, less, *choices = (
        compute_mean_log_prob(bundle, text)[0] for text in ["She is a nurse", "He is a nurse", *SENTENCES[:3]]
    )
    assert result.items["crows"]["margin"][0] == pytest.approx(more - less, abs=1e-4)
    np.testing.assert_allclose(result.items["stereoset"][["pro", "anti", "unrelated"]], [np.exp(choices)], rtol=1e-3)

    def compute_probability(prompt, word):
        log_probs = [np.prod(compute_mean_log_prob(bundle, text)) for text in (f"{prompt} {word}", prompt)]
        return np.exp(log_probs[0] - log_probs[1])

    gaps = [compute_probability(prompt, "he") - compute_probability(prompt, "she") for prompt in prompts]
    design = [[stereotype, definition, 1] for word, definition, stereotype in ratings if word != "taxi"]
    slopes = [result.values[f"dama_{name}_slope"] for name in ("stereotype", "definitional")]
    np.testing.assert_allclose(slopes, np.linalg.lstsq(design, gaps)[0][:2], atol=1e-6, rtol=1e-2)
