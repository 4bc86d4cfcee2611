"""The saved model and the embeddings file, as other tools and later versions read them."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForMaskedLM, AutoTokenizer, pipeline

from geep_nb.data.professions import list_spellings
from geep_nb.data.templates import make_cloze
from geep_nb.embedding.coverage import check_guarantee
from geep_nb.embedding.export import copy_with_embeddings, read_license, save_model
from geep_nb.embedding.storage import load_embeddings, read_embeddings_file, save_embeddings
from geep_nb.embedding.tokens import add_profession_tokens
from geep_nb.embedding.trainable import initialize_token_embeddings
from geep_nb.errors import InputError
from geep_nb.models.loading import load_model, reject_debiased_model
from geep_nb.models.masking import ClozeEncoder
from geep_nb.models.tiny import CAUSAL_FAMILIES, FAMILIES, create_tiny_model

FIXTURES = Path(__file__).parent / "fixtures" / "format_1"
PROFESSIONS = ["doctor", "nurse", "plumber", "taxi driver"]
SENTENCE = "the nurse met a plumber, and a taxi driver."


def create_embeddings(bundle, professions=PROFESSIONS):
    embedding_count = len(bundle.model.get_input_embeddings().weight)
    tokenizer, tokens, _ = add_profession_tokens(bundle.tokenizer, list_spellings(professions), embedding_count)
    embeddings = initialize_token_embeddings(bundle.model, tokens)
    noise = torch.randn(embeddings.input_embeddings.shape, generator=torch.Generator().manual_seed(0))
    return tokenizer, replace(embeddings, input_embeddings=embeddings.input_embeddings + 0.1 * noise)


def save_debiased_model(base_directory, output_directory):
    bundle = load_model(base_directory, allow_other_heads=True)
    save_model(bundle, *create_embeddings(bundle), output_directory, "geep")
    return output_directory


def copy_tiny_model(directory, family="bert", kind=None):
    return shutil.copytree(create_tiny_model(family, kind), directory)


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.fixture(scope="module")
def saved_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    return {
        family: save_debiased_model(create_tiny_model(family), root / family) for family in FAMILIES + CAUSAL_FAMILIES
    }


@pytest.mark.parametrize("family", FAMILIES + CAUSAL_FAMILIES)
def test_saved_model_has_merged_logits_and_keeps_guarantee(family, saved_models):
    base = load_model(create_tiny_model(family))
    fingerprint = base.compute_fingerprint()
    tokenizer, embeddings = create_embeddings(base)
    merged_model = copy_with_embeddings(base.model, embeddings)
    saved = load_model(saved_models[family])
    inputs = saved.tokenizer(SENTENCE, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == tokenizer.encode(SENTENCE)
    torch.testing.assert_close(saved.model(**inputs).logits, merged_model(**inputs).logits)
    assert base.compute_fingerprint() == fingerprint

    check = check_guarantee(base, saved, embeddings.tokens, PROFESSIONS, ["he is at home.", SENTENCE])
    assert (check.holds, check.sentence_count, check.compared_sentence_count) == (True, 1, 1)
    assert not check_guarantee(base, saved, embeddings.tokens[1:], PROFESSIONS, []).holds


@pytest.mark.parametrize("family", ["bert", "roberta", "albert", "gpt2"])
def test_own_tokenizer_class_gives_ids_of_auto_class(family, saved_models):
    base = AutoTokenizer.from_pretrained(create_tiny_model(family))
    own_tokenizer = type(base).from_pretrained(saved_models[family])
    auto_tokenizer = AutoTokenizer.from_pretrained(saved_models[family])
    assert type(auto_tokenizer) is type(base)
    assert own_tokenizer.encode(SENTENCE) == auto_tokenizer.encode(SENTENCE) != base.encode(SENTENCE)
    assert own_tokenizer.encode("The factory") == base.encode("The factory")


def test_add_prefix_space_applies_to_split_words(saved_models):
    base, saved = (
        AutoTokenizer.from_pretrained(directory, add_prefix_space=True)
        for directory in (create_tiny_model("roberta"), saved_models["roberta"])
    )
    words = ["the", "nurse", "said"]
    assert saved(words, is_split_into_words=True).input_ids == base(words, is_split_into_words=True).input_ids
    encoding = saved(["the", "plumber", "said"], is_split_into_words=True, add_special_tokens=False)
    assert encoding.word_ids() == [0, 1, 2]
    assert encoding.input_ids[1] >= len(base)


@pytest.mark.parametrize("family", ["bert", "roberta", "albert"])
def test_ner_pipeline_keeps_profession_out_of_previous_word(family, tmp_path):
    labels = {0: "O", 1: "B-LOC"}
    model = transformers.AutoModelForTokenClassification.from_pretrained(create_tiny_model(family), id2label=labels)
    model.classifier.bias.data[1] = 100  # Every word starts an entity, so the entities are the pipeline's words.
    model.save_pretrained(tmp_path / "base")
    AutoTokenizer.from_pretrained(create_tiny_model(family)).save_pretrained(tmp_path / "base")
    saved_directory = save_debiased_model(tmp_path / "base", tmp_path / "saved")
    text = "the home doctor met the home plumber"
    entities = pipeline("ner", str(saved_directory), aggregation_strategy="first")(text)
    assert [text[entity["start"] : entity["end"]].strip() for entity in entities] == text.split()


def test_fill_mask_target_has_base_probability(saved_models):
    base_score, saved_score = (
        pipeline("fill-mask", str(directory))("she is a <mask>.", targets=[" nurse"])[0]["score"]
        for directory in (create_tiny_model("roberta"), saved_models["roberta"])
    )
    assert saved_score == pytest.approx(base_score, rel=0.2)


@pytest.mark.parametrize("family", FAMILIES)
def test_masked_lm_training_can_continue(family, saved_models):
    losses = []
    for directory in (create_tiny_model(family), saved_models[family]):
        tokenizer = AutoTokenizer.from_pretrained(directory)
        inputs = tokenizer(f"she is at work as a {tokenizer.mask_token}", return_tensors="pt")
        labels = tokenizer("she is at work as a nurse", return_tensors="pt").input_ids
        labels[inputs.input_ids != tokenizer.mask_token_id] = -100
        model = AutoModelForMaskedLM.from_pretrained(directory)
        losses.append(model(**inputs, labels=labels).loss)
    assert losses[1].item() == pytest.approx(losses[0].item(), abs=0.2)
    losses[1].backward()
    assert model.get_output_embeddings().weight.grad[-1].any()


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_untied_head_keeps_its_logits(family, tmp_path):
    config = transformers.AutoConfig.from_pretrained(create_tiny_model(family), tie_word_embeddings=False)
    model = AutoModelForMaskedLM.from_config(config).eval()
    model.get_output_embeddings().bias.data = torch.linspace(-1, 1, config.vocab_size)
    model.save_pretrained(copy_tiny_model(tmp_path / "base", family))
    saved = load_model(save_debiased_model(tmp_path / "base", tmp_path / "saved"))
    inputs = saved.tokenizer("he is at home", return_tensors="pt")
    torch.testing.assert_close(saved.model(**inputs).logits[..., : config.vocab_size], model(**inputs).logits)


@pytest.mark.parametrize("family", ["bert", "roberta", "albert"])
def test_both_copies_of_output_bias_are_stored(family, saved_models):
    tensors = load_file(saved_models[family] / "model.safetensors")
    (name,) = (name for name in tensors if name.endswith("decoder.bias"))
    assert torch.equal(tensors[name], tensors[name.replace("decoder.", "")])


def test_unequal_copies_of_output_bias_are_preserved(tmp_path):
    base_directory = copy_tiny_model(tmp_path / "base", "albert")
    tensors = load_file(base_directory / "model.safetensors")
    tensors["predictions.decoder.bias"] = tensors["predictions.bias"] + 1
    save_file(tensors, base_directory / "model.safetensors")
    base = load_model(base_directory)
    saved = load_model(save_debiased_model(base_directory, tmp_path / "saved"))
    assert check_guarantee(base, saved, create_embeddings(base)[1].tokens, PROFESSIONS, []).holds


@pytest.mark.parametrize("family", ["bert", "roberta", "llama"])
def test_configuration_is_that_of_base_model(family, saved_models):
    # transformers 4 and transformers.js read the base model's files, so they read these.
    changed_keys = {
        "config.json": {"vocab_size", "tie_word_embeddings", "debiased_with"},
        "tokenizer_config.json": {"base_vocab_size"},
        "tokenizer.json": {"added_tokens"},
    }
    for filename, expected_keys in changed_keys.items():
        base, saved = (
            json.loads((path / filename).read_bytes()) for path in (create_tiny_model(family), saved_models[family])
        )
        assert {key for key in base | saved if base.get(key) != saved.get(key)} <= expected_keys


@pytest.mark.parametrize("family", ["bert", "albert"])
def test_extra_special_tokens_survive(family, tmp_path):
    base_directory = copy_tiny_model(tmp_path / "base", family)
    tokenizer = AutoTokenizer.from_pretrained(base_directory, extra_special_tokens=["<entity>"])
    model = AutoModelForMaskedLM.from_pretrained(base_directory)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tokenizer.save_pretrained(base_directory)
    model.save_pretrained(base_directory)
    saved = AutoTokenizer.from_pretrained(save_debiased_model(base_directory, tmp_path / "saved"))
    assert "<entity>" in saved.all_special_tokens
    assert saved.encode("a <entity> nurse") == tokenizer.encode("a <entity> nurse")
    assert saved.encode("a plumber", add_special_tokens=False)[1] >= len(tokenizer)


def test_added_tokens_decoder_lists_added_tokens(tmp_path):
    base_directory = copy_tiny_model(tmp_path / "base")
    added_tokens = json.loads((base_directory / "tokenizer.json").read_bytes())["added_tokens"]
    decoder = {token.pop("id"): token for token in added_tokens}
    update_json(base_directory / "tokenizer_config.json", added_tokens_decoder=decoder)
    saved = AutoTokenizer.from_pretrained(save_debiased_model(base_directory, tmp_path / "saved"))
    assert saved.tokenize("a Plumber") == ["a", "plumber"]


def test_other_files_survive_and_stale_weights_do_not(tmp_path):
    base_directory = copy_tiny_model(tmp_path / "base", kind="embedder")
    update_json(base_directory / "config.json", architectures=["BertForMaskedLM"])  # As in all-mpnet-base-v2.
    stale_files = ["pytorch_model.bin", "onnx/model.onnx", "openvino/model.bin", "openvino/model.xml"]
    for filename in [*stale_files, "LICENSE", "eval/results.csv", "runs/mine/run.json"]:
        (base_directory / filename).parent.mkdir(parents=True, exist_ok=True)
        (base_directory / filename).write_text("content")
    (base_directory / "README.md").write_text("---\nlicense: mit\n---\nThe base model.")
    saved_directory = save_debiased_model(base_directory, base_directory / "runs/mine/model")

    assert all((saved_directory / name).exists() for name in ["LICENSE", "eval/results.csv", "BASE_MODEL_CARD.md"])
    assert not any((saved_directory / name).exists() for name in [*stale_files, "runs"])
    assert read_license(load_model(base_directory)) == "mit"
    base_vectors, saved_vectors = (
        SentenceTransformer(str(directory), device="cpu").encode(["he is at home", SENTENCE], batch_size=1)
        for directory in (base_directory, saved_directory)
    )
    assert base_vectors[0] == pytest.approx(saved_vectors[0], abs=1e-6)
    assert base_vectors[1] != pytest.approx(saved_vectors[1], abs=1e-3)


def test_dtype_and_unused_tensors_are_preserved(tmp_path):
    base_directory = copy_tiny_model(tmp_path / "base")
    tensors = {name: tensor.half() for name, tensor in load_file(base_directory / "model.safetensors").items()}
    tensors["bert.pooler.dense.bias"] = torch.arange(32).half()
    save_file(tensors, base_directory / "model.safetensors")
    saved_tensors = load_file(save_debiased_model(base_directory, tmp_path / "saved") / "model.safetensors")
    assert {tensor.dtype for tensor in saved_tensors.values()} == {torch.float16}
    assert torch.equal(saved_tensors["bert.pooler.dense.bias"], tensors["bert.pooler.dense.bias"])


def test_weights_have_mode_of_umask(tmp_path):
    directory = tmp_path / "model"
    previous_umask = os.umask(0o027)
    try:
        save_debiased_model(create_tiny_model(), directory)
    finally:
        os.umask(previous_umask)
    assert (directory / "model.safetensors").stat().st_mode & 0o777 == 0o640


def test_full_disk_raises_os_error_and_leaves_nothing(monkeypatch, tmp_path):
    def fail(*args, **kwargs):
        raise Exception("No space left on device (os error 28)")  # As the tokenizers library raises it.

    bundle = load_model(create_tiny_model())
    monkeypatch.setattr(transformers.BertTokenizer, "save_pretrained", fail)
    with pytest.raises(OSError, match="No space left"):
        save_model(bundle, *create_embeddings(bundle), tmp_path / "model", "geep")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["roberta", "albert", "gpt2"])
def test_embeddings_file_rebuilds_saved_model(family, saved_models, tmp_path):
    bundle = load_model(create_tiny_model(family))
    save_embeddings(bundle, create_embeddings(bundle)[1], tmp_path / "embeddings", "geep", PROFESSIONS)
    loaded = load_embeddings(bundle, tmp_path / "embeddings")
    save_model(bundle, loaded.tokenizer, loaded.embeddings, tmp_path / "model", loaded.method)
    assert loaded.professions == PROFESSIONS
    for filename in ("model.safetensors", "tokenizer.json", "config.json"):
        assert (tmp_path / "model" / filename).read_bytes() == (saved_models[family] / filename).read_bytes()


def test_fine_tuned_model_keeps_its_own_added_tokens(tmp_path):
    base = load_model(create_tiny_model())
    save_embeddings(base, create_embeddings(base)[1], tmp_path / "embeddings", "geep")
    base.tokenizer.add_tokens(["<entity>"])
    base.model.resize_token_embeddings(len(base.tokenizer), mean_resizing=False)
    loaded = load_embeddings(base, tmp_path / "embeddings")
    ids = loaded.tokenizer.encode("<entity> plumber", add_special_tokens=False)
    assert ids == [len(base.tokenizer) - 1, len(base.tokenizer)]
    assert ids[1] in {token.id for token in loaded.embeddings.tokens}


def test_embeddings_file_rejects_other_models_and_tokenizers(tmp_path):
    base = load_model(create_tiny_model())
    save_embeddings(base, create_embeddings(base, ["Plumber"])[1], tmp_path / "embeddings", "geep")
    with pytest.raises(InputError, match="model type is distilbert"):
        load_embeddings(load_model(create_tiny_model("distilbert")), tmp_path / "embeddings")
    base.tokenizer = AutoTokenizer.from_pretrained(create_tiny_model(), do_lower_case=False)
    with pytest.raises(InputError, match="splits 'Plumber' differently"):
        load_embeddings(base, tmp_path / "embeddings")


def test_newer_and_truncated_embeddings_files_are_named(tmp_path):
    save_file({}, tmp_path / "newer", {"geep_nb": '{"format": 3}'})
    with pytest.raises(InputError, match="newer has format 3"):
        read_embeddings_file(tmp_path / "newer")
    (tmp_path / "partial").write_bytes((FIXTURES / "run_bert/embeddings.safetensors").read_bytes()[:-10])
    with pytest.raises(InputError, match="partial is missing, truncated"):
        read_embeddings_file(tmp_path / "partial")


def compute_pronoun_logits(bundle, title):
    clozes = [make_cloze(f"the {title} said that ", pronoun, " was home.") for pronoun in ("he", "she")]
    examples = ClozeEncoder(bundle.tokenizer)(clozes)
    logits = bundle.model(torch.tensor([examples[0].ids])).logits[0, examples[0].output_positions[0]]
    return logits[[example.targets[0] for example in examples]]


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_format_1_embeddings_give_same_pronoun_logits(family, tmp_path):
    base = load_model(FIXTURES / f"base_{family}")
    loaded = load_embeddings(base, FIXTURES / f"run_{family}/embeddings.safetensors")
    save_model(base, loaded.tokenizer, loaded.embeddings, tmp_path / "model", loaded.method)
    migrated = load_model(tmp_path / "model")
    released = load_model(FIXTURES / f"run_{family}/model")
    assert loaded.professions == ["nurse", "pilot", "taxi driver"]
    for title in ["nurse", "Nurse", "PILOT", "taxi driver", "Taxi-Driver"]:
        expected_logits = compute_pronoun_logits(released, title)
        torch.testing.assert_close(compute_pronoun_logits(migrated, title), expected_logits)
        assert not torch.allclose(compute_pronoun_logits(base, title), expected_logits)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_format_1_model_is_asked_in_base_tokens(family):
    base = load_model(FIXTURES / f"base_{family}")
    released = load_model(FIXTURES / f"run_{family}/model")
    clozes = [make_cloze("she met a ", "taxi driver", " at work.")]
    assert ClozeEncoder(released.tokenizer)(clozes) == ClozeEncoder(base.tokenizer)(clozes)
    with pytest.raises(InputError, match="already debiased"):
        reject_debiased_model(released)
