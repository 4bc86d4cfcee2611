"""The corpus cache, the built-in corpus and held-out text."""

import gzip
import json

import pytest

from geep_nb.data import heldout
from geep_nb.data.builtin_corpus import generate_builtin_sentences
from geep_nb.data.corpus import build_corpus
from geep_nb.data.files import Source, open_source
from geep_nb.data.heldout import load_held_out_text
from geep_nb.errors import InputError
from geep_nb.utils.resources import load_resource

SENTENCES = ["The tired nurse lost her office key.", "An old welder sold his yellow car."]
PROFESSIONS = ["nurse", "welder"]


@pytest.fixture
def build_and_count_reads(tmp_path, monkeypatch):
    """A function that builds one corpus, and returns how often its source has been read."""
    monkeypatch.setenv("GEEP_CACHE", str(tmp_path))
    read_count = 0

    def iter_documents():
        nonlocal read_count
        read_count += 1
        return iter(SENTENCES)

    def build(fingerprint="a"):
        assert build_corpus(Source("example", fingerprint, iter_documents), PROFESSIONS).pairs["text"][:] == SENTENCES
        return read_count

    return build


def test_corpus_is_cached_by_content_and_rules(build_and_count_reads, monkeypatch):
    assert [build_and_count_reads(), build_and_count_reads(), build_and_count_reads("b")] == [1, 1, 2]
    monkeypatch.setitem(load_resource("word_classes")["words"], "ranks", "captain")
    assert build_and_count_reads() == 3


@pytest.mark.parametrize("name", ["pairs.arrow", "manifest.json"])
def test_damaged_cache_entry_is_rebuilt(build_and_count_reads, tmp_path, name):
    build_and_count_reads()
    (path,) = tmp_path.rglob(name)
    path.write_bytes(path.read_bytes()[:-20])
    assert build_and_count_reads() == 2
    path.unlink()
    assert [build_and_count_reads(), build_and_count_reads()] == [3, 3]


def test_source_fingerprint_follows_content(tmp_path):
    for name, text in {"a.txt": "A nurse.", "b.txt": "A nurse.", "c.txt": "A welder."}.items():
        (tmp_path / name).write_text(text)
    first, second, third = (open_source(path).fingerprint for path in sorted(tmp_path.iterdir()))
    assert first == second != third


def test_builtin_sentences_use_the_typed_title():
    assert all("iOS developer" in sentence for sentence in generate_builtin_sentences(["iOS developer"], 100))


def test_held_out_text_excludes_training_sentences(tmp_path):
    (tmp_path / "train.txt").write_text(SENTENCES[0])
    (tmp_path / "test.csv").write_text(f"id,body\n1,{SENTENCES[0]}\n2,{SENTENCES[1]}\n")
    corpus = build_corpus(open_source(tmp_path / "train.txt"), PROFESSIONS)
    held_out_text = load_held_out_text(PROFESSIONS, tmp_path / "test.csv", corpus, text_column="body")
    assert {cloze.text for cloze in held_out_text.context} == {SENTENCES[1]}
    assert held_out_text.fallback_reason is None
    with pytest.raises(InputError, match=r"train\.txt"):
        load_held_out_text(PROFESSIONS, tmp_path / "train.txt", corpus)


def test_short_list_searches_all_of_wikipedia_before_falling_back(tmp_path, monkeypatch):
    assert "GEEP_DATA" in load_held_out_text(["nurse"]).fallback_reason

    documents = [f"It rained heavily on day {index} of the year." for index in range(5)] + SENTENCES
    path = tmp_path / heldout.WIKIPEDIA_FILE
    path.parent.mkdir()
    path.write_bytes(gzip.compress("\n".join(json.dumps({"text": text}) for text in documents).encode()))
    monkeypatch.setenv("GEEP_DATA", str(tmp_path))
    monkeypatch.setattr(heldout, "DOCUMENT_COUNT", 5)
    held_out_text = load_held_out_text(["nurse"], count=3)
    assert (held_out_text.origin, held_out_text.fallback_reason) == ("Wikipedia", None)
    assert {cloze.text for cloze in held_out_text.context} == {SENTENCES[0]}

    held_out_text = load_held_out_text(["nurse"])
    assert held_out_text.origin == "model-written sentences"
    assert "has 3 items" in held_out_text.fallback_reason
