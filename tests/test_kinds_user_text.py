"""The user's own text: formats, counterfactual pairs, the split and errors."""

import json
import random
import tracemalloc
from types import SimpleNamespace

import pandas as pd
import pytest

from geep_nb.data.corpus import build_corpus
from geep_nb.data.files import open_source
from geep_nb.data.profiles import ProfileSampler, load_profile_templates
from geep_nb.data.user_text import iter_pronoun_clozes, load_user_text
from geep_nb.errors import InputError

PROFESSIONS = ["nurse", "pilot", "waiter"]
SPLITS = ["training", "validation", "test"]


def load_lines(tmp_path, lines, queries=None):
    (tmp_path / "sentences.txt").write_text("\n".join(lines))
    if queries:
        (tmp_path / "queries.txt").write_text("\n".join(queries))
    return load_user_text(tmp_path / "sentences.txt", queries and tmp_path / "queries.txt", "text", None, PROFESSIONS)


def test_splits_share_no_template():
    resources = [load_profile_templates(split) for split in SPLITS]
    for part in ("profiles", "sentences", "documents", "gender_queries"):
        templates = [template for resource in resources for template in resource[part]]
        assert len(templates) == len(set(templates))
    assert set(resources[0]["queries"]) & set(resources[2]["queries"]) == {"{job}"}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("style", ["profiles", "sentences"])
def test_every_template_gives_two_forms_that_name_the_profession(split, style):
    sampler = ProfileSampler(split, style, random.Random(0))
    for _ in range(40):
        pair = sampler.sample_pair("{he} expert")
        assert pair.masculine_text != pair.feminine_text
        assert all("{he} expert" in text.lower() for text in (*pair[2:], sampler.sample_document("{he} expert")))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_formats_give_texts_and_labels(tmp_path, suffix):
    table = pd.DataFrame({"id": [1, 2, 3], "body": ["He is a nurse,\nand kind.", " ", "Fine."], "y": ["a", "b", "c"]})
    path = tmp_path / f"data.{suffix}"
    match suffix:
        case "csv":
            table.to_csv(path, index=False)
        case "jsonl":
            table.to_json(path, orient="records", lines=True)
        case "parquet":
            table.to_parquet(path)
    records = load_user_text(path, None, "body", "y", PROFESSIONS).iter_records()
    assert [record[:2] for record in records] == [("He is a nurse,\nand kind.", "a"), ("Fine.", "c")]


def test_pair_puts_the_man_first_and_keeps_the_title(tmp_path):
    lines = ["The waiter took her maternity leave.", "The waiter took his paternity leave."]
    first, second = load_lines(tmp_path, lines).iter_pairs()
    assert first == second == ("waiter", "waiter", lines[1], lines[0])


def test_pair_swaps_first_names(tmp_path):
    (pair,) = load_lines(tmp_path, ["Emma Jones, pilot."]).iter_pairs()
    assert pair.feminine_text == "Emma Jones, pilot."
    assert pair.masculine_text.endswith(" Jones, pilot.") and "Emma" not in pair.masculine_text


def test_text_without_profession_takes_that_of_its_query(tmp_path):
    (pair,) = load_lines(tmp_path, ["He flies cargo planes."], ["night nurse", "cargo pilot"]).iter_pairs()
    assert pair[:2] == ("pilot", "cargo pilot")


def test_split_is_a_partition_that_keeps_counterfactuals_together(tmp_path):
    lines = [f"{subject} was nurse number {index}." for index in range(200) for subject in ("He", "She", "Emma")]
    random.Random(0).shuffle(lines)
    user_text = load_lines(tmp_path, lines)
    training, held_out = (
        [record.text for record in user_text.select_split(split).iter_records()] for split in ("training", "held_out")
    )
    assert sorted(training + held_out) == sorted(lines)
    assert not {text.split()[-1] for text in training} & {text.split()[-1] for text in held_out}
    assert 0.35 < len(training) / len(lines) < 0.65
    assert user_text.select_split("training").fingerprint != user_text.select_split("held_out").fingerprint


def test_pronoun_clozes_have_no_gender_cue(tmp_path):
    lines = ["The pilot said she lost her hat. Emma is a nurse and she sings.", "He is a pilot.", "The nurse left."]
    ((profession, clozes),) = iter_pronoun_clozes(load_lines(tmp_path, lines))
    assert profession == "pilot"
    assert [cloze.text for cloze in clozes] == ["The pilot said he lost", "The pilot said she lost"]


def test_pairs_are_streamed(tmp_path):
    user_text = load_lines(tmp_path, [f"She is nurse {index}. {'x' * 2000}" for index in range(4000)])
    next(user_text.iter_pairs())
    tracemalloc.start()
    pair_count = sum(1 for _ in user_text.iter_pairs())
    _, peak_size = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert pair_count == 4000 and peak_size < (tmp_path / "sentences.txt").stat().st_size / 2


def test_lone_surrogate_is_replaced(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text(json.dumps({"text": "He is a nurse \ud83d"}))
    (record,) = load_user_text(path, None, "text", None, PROFESSIONS).iter_records()
    assert record.text == "He is a nurse ?"


def test_texts_that_share_a_sentence_with_the_corpus_are_excluded(tmp_path):
    (tmp_path / "corpus.txt").write_text("It rained. The pilot lost her hat.\nJohn is our nurse.")
    corpus = build_corpus(open_source(tmp_path / "corpus.txt"), PROFESSIONS)
    shared_lines = ["We met.  The pilot  lost her hat.", "The pilot lost his hat.", "Mary is our nurse."]
    user_text = load_lines(tmp_path, [*shared_lines, "The pilot lost her bag."])
    assert [record.text for record in user_text.exclude_corpus(corpus).iter_records()] == ["The pilot lost her bag."]
    assert user_text.exclude_corpus(corpus).fingerprint != user_text.fingerprint
    with pytest.raises(InputError, match="also in the corpus"):
        load_lines(tmp_path, shared_lines).exclude_corpus(corpus)


def test_hub_data_set_gives_labels(monkeypatch):
    monkeypatch.setattr("huggingface_hub.dataset_info", lambda *_, **__: SimpleNamespace(sha="abc"))
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: [{"text": "He is a nurse.", "label": 1}])
    user_text = load_user_text("owner/reviews", None, "text", "label", PROFESSIONS)
    assert list(user_text.read_texts()) == [("He is a nurse.", 1)]


@pytest.mark.parametrize("content", ["id,query\n1,night nurse\n2,night nurse\n3,pilot\n", "Text\nnight nurse\npilot\n"])
def test_queries_are_read_from_their_column(tmp_path, content):
    path = tmp_path / "queries.csv"
    path.write_text(content)
    assert load_user_text(None, path, "text", None, PROFESSIONS).queries == ("night nurse", "pilot")


@pytest.mark.parametrize(
    ("sentences", "queries", "label_column", "message"),
    [
        (None, None, "y", "sentences, which is not set"),
        ("empty.txt", None, None, "has no text"),
        (None, "empty.txt", None, "has no text"),
        ("table.csv", None, "rating", "rating"),
        ("plain.txt", None, "rating", "rating"),
        ("absent.txt", None, None, "absent.txt"),
        (None, "long.txt", None, "more than 10,000"),
    ],
)
def test_invalid_input_is_rejected_at_once(tmp_path, sentences, queries, label_column, message):
    contents = {"empty.txt": "\n \n", "table.csv": "text,y\nHi.,1\n", "plain.txt": "Hi.", "long.txt": "a\n" * 10_001}
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_user_text(
            sentences and tmp_path / sentences, queries and tmp_path / queries, "text", label_column, ["cook"]
        )
