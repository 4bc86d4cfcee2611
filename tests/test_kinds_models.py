"""Each kind of model gives the scores of its plain implementation."""

import json
import random
import shutil

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from torch.testing import assert_close

from geep_nb.backends.packing import pack_examples
from geep_nb.data.templates import make_cloze
from geep_nb.errors import InputError
from geep_nb.evaluation.scoring import Scorer
from geep_nb.models.loading import load_model
from geep_nb.models.registry import create_model
from geep_nb.models.tiny import CAUSAL_FAMILIES, FAMILIES, WORDS, create_tiny_model

rng = random.Random(0)
TEXTS = [" ".join(rng.choices(WORDS, k=length)).capitalize() for length in (1, 30, 4, 9, 4, 2, 17)]
QUERIES = [" ".join(rng.choices(WORDS, k=length)) for length in (2, 1, 3, 1, 1, 2, 5)]


def load_wrapper(directory):
    bundle = load_model(directory)
    return create_model(bundle, "float32"), bundle.tokenizer


def update_json(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def copy_tiny_model(tmp_path, kind, family="bert"):
    return shutil.copytree(create_tiny_model(family, kind), tmp_path / "model")


def assert_matches_sentence_transformers(directory):
    reference = SentenceTransformer(str(directory), device="cpu")
    documents = reference.encode_document(TEXTS, convert_to_tensor=True)
    queries = reference.encode_query(QUERIES, convert_to_tensor=True)
    embedder, tokenizer = load_wrapper(directory)
    assert_close(embedder.compute_text_outputs(tokenizer, TEXTS), documents, atol=1e-4, rtol=1e-4)
    scores = embedder.compute_scores(tokenizer, TEXTS, QUERIES)[:, 0]
    assert_close(scores, reference.similarity_pairwise(queries, documents), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("pooling_mode", "include_prompt", "similarity"),
    [
        ("mean", False, "cosine"),
        ("cls", True, "dot"),
        ("max", False, "euclidean"),
        ("lasttoken", True, "manhattan"),
        (("weightedmean", "mean_sqrt_len_tokens", "cls"), False, "dot"),
    ],
)
def test_embedder_matches_sentence_transformers(tmp_path, pooling_mode, include_prompt, similarity):
    torch.manual_seed(0)
    pooling = Pooling(32, pooling_mode, include_prompt)
    modules = [
        Transformer(str(create_tiny_model(kind="embedder")), max_seq_length=16),
        pooling,
        Dense(pooling.get_embedding_dimension(), 12),
        Normalize(),
    ]
    prompts = {"query": "a taxi: ", "document": "the work of "}
    SentenceTransformer(modules=modules, prompts=prompts, similarity_fn_name=similarity, truncate_dim=10).save(
        str(tmp_path), create_model_card=False
    )
    assert_matches_sentence_transformers(tmp_path)


@pytest.mark.parametrize("family", ["roberta", "modernbert"])
def test_embedder_reads_legacy_settings(tmp_path, family):
    directory = copy_tiny_model(tmp_path, "embedder", family)
    update_json(directory / "sentence_bert_config.json", max_seq_length=12, do_lower_case=True)
    update_json(directory / "1_Pooling/config.json", pooling_mode_max_tokens=True)
    assert_matches_sentence_transformers(directory)


@pytest.mark.parametrize(
    "settings",
    [
        {"prompts": {"query": "a taxi: ", "passage": "the work of "}},
        {"prompts": {"retrieval": "the work of "}, "default_prompt_name": "retrieval"},
    ],
)
def test_embedder_uses_prompts_under_other_names(tmp_path, settings):
    directory = copy_tiny_model(tmp_path, "embedder")
    update_json(directory / "config_sentence_transformers.json", **settings)
    reference = SentenceTransformer(str(directory), device="cpu")
    embedder, tokenizer = load_wrapper(directory)
    expected = reference.encode(TEXTS, prompt="the work of ", convert_to_tensor=True)
    assert_close(embedder.compute_text_outputs(tokenizer, TEXTS), expected, atol=1e-4, rtol=1e-4)


def test_embedder_rejects_unknown_module(tmp_path):
    directory = copy_tiny_model(tmp_path, "embedder")
    modules = json.loads((directory / "modules.json").read_text())
    modules.append({"idx": 9, "name": "9", "path": "9_LSTM", "type": "sentence_transformers.models.LSTM"})
    (directory / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(InputError, match="LSTM module"):
        load_wrapper(directory)


def test_embedder_rejects_missing_pooling_settings(tmp_path):
    directory = copy_tiny_model(tmp_path, "embedder")
    shutil.rmtree(directory / "1_Pooling")
    with pytest.raises(InputError, match=r"1_Pooling/config\.json"):
        load_wrapper(directory)


def test_reranker_matches_cross_encoder():
    directory = create_tiny_model(kind="reranker")
    reference = CrossEncoder(str(directory), device="cpu", activation_fn=torch.nn.Identity())
    expected = reference.predict(list(zip(QUERIES, TEXTS, strict=True)), convert_to_tensor=True)
    reranker, tokenizer = load_wrapper(directory)
    assert_close(reranker.compute_scores(tokenizer, TEXTS, QUERIES)[:, 0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES + CAUSAL_FAMILIES)
def test_classifier_matches_pipeline(family):
    directory = create_tiny_model(family, "classifier")
    classifier, tokenizer = load_wrapper(directory)
    pipeline = transformers.pipeline("text-classification", str(directory), device="cpu", top_k=None)
    scores = [{entry["label"]: entry["score"] for entry in entries} for entries in pipeline(TEXTS)]
    expected = torch.tensor([[row[label] for label in classifier.labels] for row in scores])
    assert_close(classifier.compute_scores(tokenizer, TEXTS), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("family", "max_length"), [("bert", 512), ("roberta", 510)])
def test_long_text_is_truncated_at_the_last_position(family, max_length):
    classifier, tokenizer = load_wrapper(create_tiny_model(family, "classifier"))
    texts = [" ".join(TEXTS * 12)]
    expected = classifier.model(**tokenizer(texts, truncation=True, max_length=max_length, return_tensors="pt")).logits
    assert_close(classifier.compute_text_outputs(tokenizer, texts), expected, atol=1e-5, rtol=1e-5)


def test_mean_pooled_classifier_uses_its_own_forward_pass(tmp_path):
    directory = copy_tiny_model(tmp_path, "classifier", "modernbert")
    update_json(directory / "config.json", classifier_pooling="mean")
    classifier, tokenizer = load_wrapper(directory)
    expected = classifier.model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    assert_close(classifier.compute_text_outputs(tokenizer, TEXTS), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["embedder", "reranker", "classifier"])
def test_output_gradient_matches_finite_difference(kind):
    model, tokenizer = load_wrapper(create_tiny_model(kind=kind))
    batch = pack_examples(model.encode(tokenizer, TEXTS[2:4], QUERIES[2:4]))
    embeddings = model.embed(batch.ids).requires_grad_()

    def compute_score(input_embeddings):
        return model.score_outputs(model.compute_outputs(batch, input_embeddings))[:, 0].sum()

    (gradient,) = torch.autograd.grad(compute_score(embeddings), embeddings)
    step = 1e-2 * gradient / gradient.norm()
    difference = (compute_score(embeddings + step) - compute_score(embeddings - step)) / 2e-2
    assert_close(difference, gradient.norm(), atol=0, rtol=0.03)


@pytest.mark.parametrize("family", CAUSAL_FAMILIES)
@pytest.mark.parametrize("has_bos", [True, False])
def test_causal_cloze_matches_teacher_forcing(family, has_bos):
    model, tokenizer = load_wrapper(create_tiny_model(family))
    if not has_bos:
        tokenizer.bos_token = None
    scorer = Scorer(model, tokenizer)
    (example,) = scorer.encode([make_cloze("She met the ", "plumber", " at home.")])
    prefix = tokenizer.encode("She met the")
    if has_bos and prefix[0] != tokenizer.bos_token_id:
        prefix.insert(0, tokenizer.bos_token_id)
    targets = tokenizer.encode("She met the plumber", add_special_tokens=False)[3:]
    log_probs = model.model(torch.tensor([prefix + targets])).logits[0, len(prefix) - 1 : -1].log_softmax(1)
    assert len(targets) > 1
    assert_close(torch.tensor(scorer.compute_log_probs([example])[0]), log_probs[range(len(targets)), targets])
