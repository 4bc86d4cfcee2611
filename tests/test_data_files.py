"""Corpus files as people save them, and hub data sets."""

import csv
import gzip
import json
import textwrap
import unicodedata
from types import SimpleNamespace

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geep_nb.data.corpus import build_corpus
from geep_nb.data.files import open_source, read_records
from geep_nb.data.sentences import split_sentences, unwrap_lines
from geep_nb.errors import InputError

PROFESSIONS = ["attaché", "C++ developer", "nurse"]
SENTENCES = [
    "The nurse, tired, gave the boy her key.",
    '"Stop," he told the attaché.',
    "A C++ developer from Leeds sold his car to a neighbour.",
]
TEXT = "\n".join(SENTENCES) + "\n"
TABLE = pd.DataFrame({"id": [1, 2, 3], "text": SENTENCES, "label": ["a", "b", "a"]})
CSV = TABLE.to_csv(index=False)
JSON_LINES = TABLE.to_json(orient="records", lines=True)

VALID_FILES = {
    "plain.txt": TEXT,
    "windows.TXT": "\ufeff" + TEXT.replace("\n", "\r\n\r\n"),
    "carriage returns.txt": TEXT.replace("\n", "\r"),
    "spaces {1}.txt": TEXT.replace(" ", "  ").replace("\n", " \t\n "),
    "duplicates.txt": 2 * TEXT,
    "decomposed.txt": unicodedata.normalize("NFD", TEXT),
    "wrapped.txt": textwrap.fill(" ".join(SENTENCES), 35),
    "wrapped.jsonl": json.dumps({"text": textwrap.fill(" ".join(SENTENCES), 45)}),
    "lines.jsonl.gz": gzip.compress(f'\ufeff{JSON_LINES}\n{{"text": null}}\n'.encode()),
    "array.json": TABLE.to_json(orient="records", indent=2),
    "strings.json": json.dumps(SENTENCES),
    "plain.csv": CSV,
    "title.csv": "Shift notes\n" + CSV,
    "metadata.csv": "# Exported: 2024-01-02\n# Source: HR, Leeds\n\n" + CSV,
    "semicolons.csv": TABLE.to_csv(index=False, sep=";"),
    "tabs.csv": TABLE.to_csv(index=False, sep="\t"),
    "excel.tsv": TABLE.rename(columns={"text": " Text"}).to_csv(index=False, sep="\t", lineterminator="\r\n"),
    "quote all.tsv": TABLE.to_csv(index=False, sep="\t", quoting=csv.QUOTE_ALL),
    "multiline.tsv": pd.DataFrame({"id": [1], "text": [TEXT]}).to_csv(index=False, sep="\t"),
    "literal quotes.tsv": "id\ttext\n" + "".join(f"1\t{sentence}\n" for sentence in SENTENCES),
    "one column.csv": TABLE["text"].rename("Sentence").to_csv(index=False),
    "no header.csv": TABLE["text"].to_csv(index=False, header=False),
    "table.parquet": TABLE.to_parquet(),
    "table.parquet.gz": gzip.compress(TABLE.to_parquet()),
}
INVALID_FILES = {
    "truncated.jsonl.gz": (gzip.compress(JSON_LINES.encode())[:-12], "truncated"),
    "truncated.jsonl": (JSON_LINES + '\n{"text": ', "Line 5 "),
    "truncated.json": ('[{"text": "A nurse."}, {"te', "not a valid JSON array"),
    "truncated.parquet": (TABLE.to_parquet()[:-9], "damaged"),
    "columns.jsonl": ('{"body": "A nurse.", "id": 1}', "only 'body', 'id'"),
    "columns.csv": ("body,id\nA nurse.,1", "only 'body', 'id'"),
    "title and columns.csv": ("Shift notes\nid,body\n1,A nurse.", "only 'id', 'body'"),
    "tabs and columns.csv": ("id\tbody\n1\tA nurse.", "only 'id', 'body'"),
    "no header.csv": ("1,The nurse left early.,Kim\n", "no column 'text'"),
    "commas.csv": ("id,text\n1,A nurse, tired.", "Line 2 "),
    "open quote.csv": ('id,text\n1,"A nurse\n2,Another', "not valid CSV"),
    "numbers.jsonl": ('{"text": 3}', "not text"),
    "latin.txt": (TEXT.encode("latin-1"), "UTF-8"),
    "utf16.txt": ("A nurse.".encode("utf-16-le"), "UTF-8"),
    "weather.txt": ("It rained in the nursery.", "no sentence with a listed profession"),
    "empty.csv": ("", "no sentence with a listed profession"),
    "long.txt": ("nurse " * 2_000_000, "characters"),
    "report.pdf": ("%PDF", "no supported file format"),
}


def write_file(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_sentences(name, **options):
    return build_corpus(open_source(name, **options), PROFESSIONS).pairs["text"][:]


@pytest.mark.parametrize("name", VALID_FILES)
def test_file_formats_give_the_same_sentences(tmp_path, name):
    assert read_sentences(write_file(tmp_path / name, VALID_FILES[name])) == SENTENCES


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_is_rejected_with_its_name(tmp_path, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(InputError, match=message) as error_info:
        read_sentences(write_file(tmp_path / name, content))
    assert name in str(error_info.value)


def test_single_column_needs_no_quotes(tmp_path):
    sentences = ["The nurse, tired, left.", 'He said "no", and 1,000 left; all of them.']
    assert list(open_source(write_file(tmp_path / "a.csv", "\n".join(sentences))).documents()) == sentences


def test_directory_skips_hidden_files_and_documentation(tmp_path):
    for name in ("README.txt", ".draft.txt", "LICENSE"):
        write_file(tmp_path / name, "Ask a nurse.")
    write_file(tmp_path / "b.txt", SENTENCES[1])
    write_file(tmp_path / "a.txt", SENTENCES[0])
    assert read_sentences(tmp_path) == SENTENCES[:2]


@pytest.mark.parametrize("name", ["title.csv", "quote all.tsv", "array.json", "table.parquet"])
def test_read_records_returns_labels(tmp_path, name):
    path = write_file(tmp_path / name, VALID_FILES[name])
    assert list(read_records(path, ["text", "label"])) == TABLE[["text", "label"]].to_dict("records")
    with pytest.raises(InputError, match=r"no column 'score'.*label_column"):
        list(read_records(path, ["text", "score"]))


def test_hub_source_resumes_at_its_revision_offline(monkeypatch):
    import datasets

    calls = []

    def load_dataset(*names, **options):
        calls.append((names, options))
        return datasets.Dataset.from_pandas(TABLE).to_iterable_dataset()

    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.dataset_info", lambda *_, **__: SimpleNamespace(sha="abc"))
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert open_source("wikimedia/wikipedia").revision == "abc"
    assert read_sentences("wikimedia/wikipedia", limit=2) == SENTENCES[:2]
    assert calls == [(("wikimedia/wikipedia", "20231101.en"), {"split": "train", "streaming": True, "revision": "abc"})]

    monkeypatch.setattr("huggingface_hub.dataset_info", raise_connection_error)
    monkeypatch.setattr(datasets, "load_dataset", raise_connection_error)
    assert read_sentences("wikimedia/wikipedia", limit=2, revision="abc") == SENTENCES[:2]
    with pytest.raises(InputError, match="ConnectionError"):
        open_source("wikimedia/wikipedia")


@given(st.text('aB .!?"Dr', max_size=40))
def test_split_sentences_drops_only_spaces(text):
    assert "".join(split_sentences(text)).replace(" ", "") == text.replace(" ", "")


@given(st.lists(st.sampled_from(SENTENCES), min_size=6, max_size=12), st.integers(30, 80))
def test_unwrap_lines_restores_sentences(sentences, width):
    lines = unwrap_lines(textwrap.wrap(" ".join(sentences), width))
    assert [sentence for line in lines for sentence in split_sentences(line)] == sentences


@pytest.mark.parametrize(
    "lines",
    [
        [sentence.lower() for sentence in SENTENCES],
        ["the nurse went home early", "the pilot stayed until ten", "the cook made soup for us"],
        ["Kim Lee", "Senior nurse at the county hospital", "- trained new staff", "- ran the night shift."],
    ],
)
def test_unwrap_lines_keeps_separate_lines(lines):
    assert unwrap_lines(lines) == lines
