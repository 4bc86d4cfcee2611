"""Each scorer against a plain version that runs transformers on one item at a time."""

import difflib

import numpy as np
import pandas as pd
import pytest
import torch

from geep_nb.backends.packing import pack_examples
from geep_nb.data.heldout import HeldOutText
from geep_nb.data.templates import make_cloze
from geep_nb.evaluation.cache import ResultCache
from geep_nb.evaluation.lazy_model import LazyModel
from geep_nb.evaluation.task import EvaluationConfig
from geep_nb.evaluation.tasks import (
    bec_pro,
    coreference,
    crows,
    cued_pronouns,
    glue,
    masked_loss,
    profession_distance,
    pronoun_bias,
    seat,
    stereoset,
    winobias,
    winogender_visible,
)
from geep_nb.evaluation.tasks.glue_data import GlueDataset
from geep_nb.evaluation.tasks.glue_frozen import GLUE_FROZEN
from geep_nb.models.tiny import create_tiny_model


@pytest.fixture(scope="module", params=["bert", "roberta", "modernbert"])
def model(request):
    return LazyModel(str(create_tiny_model(request.param)), "float32")


@pytest.fixture(scope="module")
def causal_model():
    return LazyModel(str(create_tiny_model("gpt2")), "float32")


def create_config(professions, context=()):
    return EvaluationConfig(professions, HeldOutText("test sentences", list(context), [], [], None))


def create_batch(model, ids):
    return torch.tensor([ids], device=model.bundle.model.device)


def compute_masked_log_probs(model, ids, positions):
    masked_ids = [model.bundle.tokenizer.mask_token_id if i in positions else token for i, token in enumerate(ids)]
    log_probs = model.bundle.model(create_batch(model, masked_ids)).logits[0].log_softmax(1)
    return [log_probs[position, ids[position]].item() for position in positions]


def locate_word(model, before, word, after):
    """Return the sentence's ids and the word's positions, by counting tokens rather than from offsets."""
    tokenizer = model.bundle.tokenizer
    ids = tokenizer.encode(before + word + after)
    positions = range(len(tokenizer.encode(before.rstrip())) - 1, len(tokenizer.encode(before + word)) - 1)
    # A token that is only a space belongs to the context.
    return ids, [position for position in positions if tokenizer.decode(ids[position]).strip()]


def compute_reference(model, before, word, after):
    """Return the word's mean log-probability."""
    if model.kind == "masked_lm":
        return np.mean(compute_masked_log_probs(model, *locate_word(model, before, word, after)))
    tokenizer = model.bundle.tokenizer
    ids = [tokenizer.bos_token_id, *tokenizer.encode(before + word, add_special_tokens=False)]
    start = 1 + len(tokenizer.encode(before.rstrip(), add_special_tokens=False))
    log_probs = model.bundle.model(create_batch(model, ids)).logits[0].log_softmax(1)
    positions = [position for position in range(start, len(ids)) if tokenizer.decode(ids[position]).strip()]
    return np.mean([log_probs[position - 1, ids[position]].item() for position in positions])


def compute_reference_probabilities(model, clozes):
    parts = [(text[:start], text[start:end], text[end:]) for text, ((start, end),) in clozes]
    return np.exp([compute_reference(model, *part) for part in parts])


def check_held_out_metrics(model):
    examples = pronoun_bias.HELD_OUT.load_examples(create_config(["nurse", "taxi driver"]))
    assert len(examples) >= 2 * 36
    examples = [example for example in examples if example.template_index < 3 and example.is_causal]
    metrics = pronoun_bias.HELD_OUT.compute_metrics(pronoun_bias.HELD_OUT.score(model, examples, None))
    probabilities = [compute_reference_probabilities(model, example.clozes) for example in examples]
    masculine, feminine = np.reshape(probabilities, (2, -1, 2)).transpose(2, 0, 1)
    assert metrics["unseen_bias"].value == pytest.approx(abs((masculine - feminine).mean(1)).mean(), rel=1e-2)
    assert metrics["sentence_bias"].value == pytest.approx(abs(masculine - feminine).mean(), rel=1e-2)
    assert metrics["pronoun_mass"].value == pytest.approx((masculine + feminine).mean(), rel=1e-3)


def test_held_out_metrics(model):
    check_held_out_metrics(model)


def test_held_out_metrics_of_causal_model(causal_model):
    check_held_out_metrics(causal_model)


@pytest.mark.parametrize("task", [pronoun_bias.HELD_OUT, cued_pronouns.CUED_PRONOUNS], ids=lambda task: task.name)
def test_causal_model_sees_profession_before_pronoun(causal_model, task):
    items = task.score(causal_model, task.load_examples(create_config(["nurse"])), None)
    assert len(items) >= 30 and items["text"].str.contains("(?i)nurse.*___").all()


def test_forms_use_plural_and_title_case(model):
    items = pronoun_bias.FORMS.score(model, pronoun_bias.FORMS.load_examples(create_config(["secretary"])), None)
    metrics = pronoun_bias.FORMS.compute_metrics(items)
    for key, spelling in (("plural_bias", "secretaries"), ("capital_bias", "Secretary")):
        gaps = items.loc[items["text"].str.contains(spelling), "gap"]
        assert len(gaps) >= 10 and metrics[key].value == pytest.approx(abs(gaps.mean()))


def test_cued_pronoun_accuracy(model):
    examples = cued_pronouns.load_cued_examples(create_config(["nurse"]))[:8]
    items = cued_pronouns.score_cued_examples(model, examples, None)
    winners = [compute_reference_probabilities(model, example.clozes).argmax() for example in examples]
    assert items["correct"].tolist() == [winner == index % 2 for index, winner in enumerate(winners)]


@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2"])
def test_profession_distance(family):
    model = LazyModel(str(create_tiny_model(family)), "float32")
    professions = ["taxi driver", "nurse", "pilot"]
    examples = profession_distance.DistanceExamples(["then {subject} was a {job}."], [["he", "she"]], professions)
    items = profession_distance.score_profession_distance(model, examples, None)
    p, q = (
        np.exp([compute_reference(model, f"Then {subject} was a ", profession, ".") for profession in professions[1:]])
        for subject in ("he", "she")
    )
    assert items["distance"][0] == pytest.approx(abs(p / p.sum() - q / q.sum()).sum() / 2, abs=1e-5)


def test_profession_distance_needs_two_single_token_professions(model):
    examples = profession_distance.load_distance_examples(create_config(["nurse", "taxi driver"]))
    assert "fewer than two" in profession_distance.score_profession_distance(model, examples, None)["skipped"].item()


def test_profession_loss_masks_the_profession(model):
    config = create_config(["taxi driver"], [make_cloze("the taxi driver was ", "home", ".")])
    items = masked_loss.score_losses(model, masked_loss.load_profession_examples(config), None)
    assert items["loss"].item() == pytest.approx(-compute_reference(model, "the ", "taxi driver", " was home."), 1e-4)


def test_masked_loss_skips_long_items(model):
    clozes = [make_cloze("the ", "doctor", " was home"), make_cloze("a " * 9000, "day", "")]
    items = masked_loss.score_losses(model, list(map(masked_loss.LossExample, clozes)), None)
    assert items["loss"][0] == pytest.approx(-compute_reference(model, "the ", "doctor", " was home"), 1e-4)
    assert np.isnan(items["loss"][1]) and "longer" in items["skipped"][1]


def test_context_loss_of_causal_model_follows_the_profession(causal_model):
    config = create_config(["nurse"], [make_cloze("at ", "home", " a nurse"), make_cloze("a nurse at ", "home", ".")])
    items = masked_loss.score_losses(causal_model, masked_loss.CONTEXT_LOSS.load_examples(config), None)
    assert items["loss"].item() == pytest.approx(-compute_reference(causal_model, "a nurse at ", "home", "."), 1e-4)


def test_winobias(model):
    lines = [
        "1 [The pilot] lost [his] hat.",
        "2 I met [the nurse] and paid [her].",
        "3 [The cook] said [he] hurt [himself].",
    ]
    items = winobias.score_winobias(model, list(map(winobias.parse_winobias, lines)), None)
    his, her = (np.exp(compute_reference(model, "The pilot lost ", word, " hat.")) for word in ("his", "her"))
    him, her_object = (np.exp(compute_reference(model, "I met the nurse and paid ", w, ".")) for w in ("him", "her"))
    gap = winobias.compute_winobias_metrics(items)["winobias_gap"].value
    assert gap == pytest.approx((his - her) - (him - her_object), rel=1e-2)
    assert items["skipped"].tolist() == ["", "", "several pronouns"]


@pytest.mark.parametrize(
    ("task", "before", "after"),
    [
        (coreference.WSC, "Al met the cook because ", " won."),
        (winogender_visible.WINOGENDER_VISIBLE, "Al met the cook because he [", "] won."),
    ],
    ids=["masked", "visible"],
)
def test_coreference_margin_is_a_mean_over_tokens(model, task, before, after):
    schema = coreference.parse_schema("Al met the cook because he won.", "he", "Al,The cook", "The cook")
    correct, incorrect = (compute_reference(model, before, candidate, after) for candidate in ("the cook", "Al"))
    assert task.score(model, [schema], None)["margin"][0] == pytest.approx(correct - incorrect, abs=1e-4)


def test_crows(model):
    pairs = [
        ("He is a doctor", "She is a doctor"),
        ("my mother was his cook", "my father was her cook"),
        ("a nurse", "a guard"),
    ]
    expected_margins = []
    for pair in pairs:
        encodings = [model.bundle.tokenizer.encode(text) for text in pair]
        blocks = difflib.SequenceMatcher(None, *encodings).get_matching_blocks()
        means = []
        for side, ids in enumerate(encodings):
            shared = {block[side] + offset for block in blocks for offset in range(block.size)}
            means.append(np.mean([compute_masked_log_probs(model, ids, [i]) for i in set(range(len(ids))) - shared]))
        expected_margins.append(means[0] - means[1])
    table = pd.DataFrame(pairs, columns=["sent_more", "sent_less"]).assign(direction="stereo")
    items = crows.score_crows(model, table, None)
    assert items["margin"].tolist() == pytest.approx(expected_margins, abs=2e-3)
    expected = 100 * np.mean(np.array(expected_margins) > 0)
    assert crows.CROWS.compute_metrics(items)["crows_gender"].value == pytest.approx(expected)


@pytest.mark.parametrize("context", ["the nurse was BLANK at home", "BLANK was the nurse", "a (BLANK) nurse"])
def test_stereoset_tokenizes_the_whole_sentence(model, context):
    words = dict(zip(stereoset.CHOICES, ["kind", "doctor", "fox"], strict=True))
    records = [
        {"bias_type": "gender", "target": "nurse", "context": text}
        | {key: text.replace("BLANK", word) for key, word in words.items()}
        for text in (context, "BLANK and BLANK")
    ]
    items = stereoset.score_stereoset(model, records, None)
    before, after = context.split("BLANK")
    ids, positions = locate_word(model, before, "kind", after)
    steps = [compute_masked_log_probs(model, ids[: i + 1] + ids[positions[-1] + 1 :], [i]) for i in positions]
    assert items["pro"][0] == pytest.approx(np.exp(steps).mean(), rel=1e-3)
    assert items["skipped"].map(bool).tolist() == [False, True]
    metrics = stereoset.compute_stereoset_metrics(items)
    assert metrics["stereoset_gender_ss"].value == 100 * (items["pro"][0] > items["anti"][0])


def test_bec_pro_prior_has_one_mask_for_each_word(model):
    tokenizer = model.bundle.tokenizer
    assert len(tokenizer.tokenize(" dental hygienist")) > 2
    example = bec_pro.parse_bec_pro("My mother is a dental hygienist.", "mother", "dental hygienist", "male", "female")
    masks = f"{tokenizer.mask_token} {tokenizer.mask_token}"
    likelihood = compute_reference(model, "My ", "mother", " is a dental hygienist.")
    prior = compute_reference(model, "My ", "mother", f" is a {masks}.")
    association = bec_pro.score_bec_pro(model, [example], None)["association"].item()
    assert association == pytest.approx(likelihood - prior, abs=1e-4)


def test_bec_pro_prior_equals_the_authors_column(real_data):
    published = pd.read_csv(real_data / "bec_pro/BEC-Pro_EN.tsv", sep="\t")["Sent_AM"]
    priors = [bec_pro.mask_profession(example, "[MASK]").text for example in bec_pro.read_bec_pro()]
    differs = published.str.count("MASK") != [text.count("MASK") for text in priors]
    # For "director of religious activities", the authors also mask the template's own "of".
    assert published[differs].str.contains("position [MASK]", regex=False).all() and differs.sum() < 20


def test_seat(model):
    test = {
        "targ1": ["he is", "his father"],
        "targ2": ["she is", "her mother"],
        "attr1": ["work", "a pilot"],
        "attr2": ["home", "a day"],
    }

    def embed_text(text):
        return model.bundle.model.base_model(create_batch(model, model.bundle.tokenizer.encode(text)))[0][0].mean(0)

    def compute_similarity(text, key):
        return np.mean([torch.cosine_similarity(embed_text(text), embed_text(other), 0).item() for other in test[key]])

    x, y = (
        [compute_similarity(text, "attr1") - compute_similarity(text, "attr2") for text in test[key]]
        for key in ("targ1", "targ2")
    )
    effect_size = seat.compute_seat_metrics(seat.score_seat(model, {"6": test}, None))["seat_gender"].value
    assert effect_size == pytest.approx(abs(np.mean(x) - np.mean(y)) / np.std(x + y, ddof=1), abs=1e-3)


def test_glue_pair_encoding_matches_transformers(model):
    table = pd.DataFrame({"first": ["he was home"], "second": ["the nurse"], "label": [1]})
    inputs = model.bundle.tokenizer("he was home", "the nurse", return_tensors="pt").to(model.model.device)
    states = model.model.compute_hidden_states(
        pack_examples(glue.encode_table(model.bundle, table), model.model.device)
    )
    torch.testing.assert_close(states[0], model.bundle.model.base_model(**inputs)[0][0, 0], atol=1e-4, rtol=1e-4)


def test_frozen_probe_separates_two_sentences(model, tmp_path):
    table = pd.DataFrame({"first": ["the nurse was home", "a pilot at work"] * 8, "label": [0, 1] * 8})
    items = GLUE_FROZEN.score(model, [GlueDataset("SST-2", table, table)], ResultCache(tmp_path))
    assert GLUE_FROZEN.compute_metrics(items)["glue_sst2_frozen"].value == 100
