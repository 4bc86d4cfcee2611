"""Kinds of model, fingerprints, revisions and damaged files."""

import json
import shutil

import huggingface_hub.constants
import pytest
import transformers
from safetensors.torch import load_file, save_file

from geep_nb.errors import InputError
from geep_nb.models import loading
from geep_nb.models.loading import load_masked_lm, load_model
from geep_nb.models.tiny import create_tiny_model

MAIN_COMMIT = "a" * 40
CONVERTED_COMMIT = "b" * 40


def copy_tiny_model(directory, family="bert", kind=None):
    return shutil.copytree(create_tiny_model(family, kind), directory)


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("roberta", "masked_lm"),
        ("llama", "causal_lm"),
        ("bert", "embedder"),
        ("bert", "reranker"),
        ("bert", "classifier"),
    ],
)
def test_kind_is_read_from_files(family, kind, tmp_path):
    assert load_model(copy_tiny_model(tmp_path / "gpt2-classifier-embedder", family, kind)).kind == kind


def test_one_logit_without_cross_encoder_keys_is_classifier(tmp_path):
    directory = copy_tiny_model(tmp_path / "model", kind="reranker")
    config = json.loads((directory / "config.json").read_text())
    del config["sentence_transformers"]
    (directory / "config.json").write_text(json.dumps(config))
    assert load_model(directory).kind == "classifier"


def test_bare_encoder_without_pooler_is_embedder(tmp_path):
    directory = copy_tiny_model(tmp_path / "model")
    transformers.BertModel.from_pretrained(directory, add_pooling_layer=False).save_pretrained(directory)
    bundle = load_model(directory)
    assert bundle.kind == "embedder"
    assert bundle.compute_fingerprint() == load_model(directory).compute_fingerprint()


def test_other_head_loads_only_when_allowed(tmp_path):
    directory = copy_tiny_model(tmp_path / "model")
    transformers.BertForTokenClassification.from_pretrained(directory).save_pretrained(directory)
    assert load_model(directory, allow_other_heads=True).kind == "other"
    with pytest.raises(InputError, match=r"BertForTokenClassification.*geep apply"):
        load_model(directory)


def test_missing_weight_is_rejected(tmp_path):
    directory = copy_tiny_model(tmp_path / "model", kind="classifier")
    update_json(directory / "config.json", architectures=["BertForMaskedLM"])
    with pytest.raises(InputError, match=r"lacks the weight cls\.predictions"):
        load_masked_lm(directory)


@pytest.mark.parametrize(
    ("filename", "values"),
    [
        ("config.json", {"hidden_act": "relu"}),
        ("tokenizer_config.json", {"do_lower_case": False}),
        ("tokenizer_config.json", {"model_max_length": 16}),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}),
    ],
)
def test_fingerprint_covers_settings_and_not_location(filename, values, tmp_path):
    fingerprint = load_model(create_tiny_model("bert", "embedder")).compute_fingerprint()
    directory = copy_tiny_model(tmp_path / "model", kind="embedder")
    bundle = load_model(directory)
    bundle.tokenizer(["a", "a nurse"], padding=True, truncation=True, max_length=8)
    assert bundle.compute_fingerprint() == fingerprint
    update_json(directory / filename, **values)
    assert load_model(directory).compute_fingerprint() != fingerprint


@pytest.mark.parametrize("filename", ["model.safetensors", "tokenizer.json", "tokenizer_config.json", "config.json"])
def test_truncated_file_is_named(filename, tmp_path):
    path = copy_tiny_model(tmp_path / "model") / filename
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match=filename):
        load_model(path.parent)


@pytest.fixture
def hub_cache(monkeypatch, tmp_path):
    """Cache a hub repository whose main branch has only pickled weights, and whose conversion is in refs/pr/1."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--owner--model"
    main_snapshot = copy_tiny_model(repository / "snapshots" / MAIN_COMMIT)
    (main_snapshot / "model.safetensors").rename(main_snapshot / "pytorch_model.bin")
    weights_path = copy_tiny_model(repository / "snapshots" / CONVERTED_COMMIT) / "model.safetensors"
    tensors = load_file(weights_path)
    save_file(tensors | {"bert.pooler.dense.bias": tensors["cls.predictions.bias"][:32].clone()}, weights_path)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(MAIN_COMMIT)
    (repository / "refs/refs/pr").mkdir(parents=True)
    (repository / "refs/refs/pr/1").write_text(CONVERTED_COMMIT)
    hub_files = {None: ["pytorch_model.bin"], MAIN_COMMIT: ["pytorch_model.bin"]}
    monkeypatch.setattr(
        loading, "list_hub_files", lambda name, revision: hub_files.get(revision, ["model.safetensors"])
    )
    monkeypatch.setattr(loading, "auto_conversion", lambda *args, **kwargs: (str(weights_path), "refs/pr/1", False))
    return weights_path


def test_converted_weights_define_revision_and_fingerprint(hub_cache):
    bundle = load_model("owner/model")
    assert bundle.revision == CONVERTED_COMMIT
    assert "bert.pooler.dense.bias" in bundle.unused_tensors
    fingerprint = bundle.compute_fingerprint()
    assert load_model("owner/model", revision=bundle.revision).compute_fingerprint() == fingerprint
    save_file({name: tensor + 1 for name, tensor in load_file(hub_cache).items()}, hub_cache)
    assert load_model("owner/model").compute_fingerprint() != fingerprint


def test_revision_without_safetensors_is_rejected(hub_cache):
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        load_model("owner/model", revision=MAIN_COMMIT)


def test_hub_files_are_downloaded_without_stale_weights(monkeypatch, tmp_path):
    repository = copy_tiny_model(tmp_path / "repository", kind="embedder")
    stale_files = ["tf_model.h5", "onnx/model.onnx", "onnx/config.json"]
    hub_files = [path.relative_to(repository).as_posix() for path in repository.rglob("*") if path.is_file()]

    def download(name, filename, revision):
        path = tmp_path / MAIN_COMMIT / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(repository / filename, path)

    monkeypatch.setattr(loading, "list_hub_files", lambda name, revision: hub_files + stale_files)
    monkeypatch.setattr(loading, "cached_file", download)
    bundle = load_model("owner/model")
    assert (bundle.kind, bundle.revision) == ("embedder", MAIN_COMMIT)
    assert all(map(bundle.get_file, hub_files))


def test_cached_model_loads_when_hub_is_unreachable(monkeypatch):
    def fail(name, revision):
        raise ConnectionError("no network")

    directory = create_tiny_model()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(loading, "list_repo_files", fail)
    monkeypatch.setattr(loading, "cached_file", lambda name, filename, revision: directory / filename)
    assert load_model("owner/model").kind == "masked_lm"
