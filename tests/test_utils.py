"""Atomic writes, code fingerprints, trie patterns and public data files."""

import errno
import hashlib
import json
import os
import re
import stat
import tomllib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geep_nb.data.professions import load_professions
from geep_nb.errors import InputError, MissingDataError
from geep_nb.utils import fingerprint
from geep_nb.utils.downloads import download_file, get_public_file
from geep_nb.utils.files import write_atomically
from geep_nb.utils.hashing import hash_file
from geep_nb.utils.patterns import build_trie_pattern
from geep_nb.utils.resources import load_resource

LITERALS = st.text("ab.+(|\\ é", max_size=4)


@given(st.lists(LITERALS, min_size=1), LITERALS)
def test_trie_pattern_matches_exactly_its_texts(texts, other_text):
    pattern = re.compile(build_trie_pattern(texts))
    assert all(pattern.match(text)[0] == text for text in texts)
    assert bool(pattern.fullmatch(other_text)) == (other_text in texts)


def test_written_files_get_the_umask_mode(tmp_path):
    previous_umask = os.umask(0o027)
    try:
        with write_atomically(tmp_path / "model") as temporary_path:
            temporary_path.mkdir()
            (temporary_path / "model.safetensors").touch(0o600)
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE((tmp_path / "model" / "model.safetensors").stat().st_mode) == 0o640


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "Error writing bytes to file"),
        Exception("No space left on device (os error 28)"),
        RuntimeError("[enforce fail at inline_container.cc:672] . unexpected pos 704 vs 598"),
    ],
)
def test_full_disk_raises_os_error_and_keeps_the_target(tmp_path, error):
    target = tmp_path / "tokenizer.json"
    target.write_text("previous")
    with pytest.raises(OSError, match=r"No space left on device.*tokenizer\.json"), write_atomically(target):
        raise error
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


def test_other_errors_propagate_unchanged(tmp_path):
    with pytest.raises(KeyError), write_atomically(tmp_path / "results.json"):
        raise KeyError("steps")


PACKAGE_FILES = {
    "methods/fit.py": '"""Fit."""\nlazy from ..data import words\nRATE = 1  # Tuned.\n',
    "data/words.py": "from .loader import load_templates\nWORDS = load_templates('training')\n",
    "data/loader.py": "def load_templates(split):\n    return load_resource(f'{split}_templates')\nPAGE = 'a.html'\n",
    "data/unused.py": "UNUSED = 1\n",
    "resources/training_templates.toml": "# Written once.\npronoun = 'he'\n",
    "resources/test_templates.toml": "pronoun = 'he'\n",
    "resources/a.html": "<p>",
}


@pytest.mark.parametrize(
    ("name", "old_text", "new_text", "expected_change"),
    [
        ("methods/fit.py", "RATE = 1", "RATE = 2", True),
        ("methods/fit.py", "Fit.", "Train.", False),
        ("methods/fit.py", "  # Tuned.", "\n\n", False),
        ("data/loader.py", "PAGE", "REPORT", True),
        ("data/unused.py", "1", "2", False),
        ("resources/training_templates.toml", "'he'", "'she'", True),
        ("resources/training_templates.toml", "once", "twice", False),
        ("resources/test_templates.toml", "'he'", "'she'", False),
        ("resources/a.html", "<p>", "<div>", True),
    ],
)
def test_fingerprint_follows_only_relevant_edits(tmp_path, monkeypatch, name, old_text, new_text, expected_change):
    package = tmp_path / "geep_nb"
    for file_name, text in PACKAGE_FILES.items():
        (package / file_name).parent.mkdir(parents=True, exist_ok=True)
        (package / file_name).write_text(text)
    resources = package / "resources"
    monkeypatch.setattr(fingerprint, "RESOURCE_DIRECTORY", resources)
    monkeypatch.setattr(
        fingerprint, "load_resource", lambda name: tomllib.loads((resources / f"{name}.toml").read_text())
    )
    original_fingerprint = fingerprint.fingerprint_code("geep_nb.methods")
    (package / name).write_text(PACKAGE_FILES[name].replace(old_text, new_text))
    assert (fingerprint.fingerprint_code("geep_nb.methods") != original_fingerprint) == expected_change


def test_fingerprint_rejects_unknown_module():
    with pytest.raises(ModuleNotFoundError, match="absent"):
        fingerprint.fingerprint_code("geep_nb.absent")


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    monkeypatch.setenv("GEEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_is_cached_and_verified(server_url, tmp_path):
    (tmp_path / "file").write_bytes(b"expected")
    digest = hashlib.sha256(b"expected").hexdigest()
    download_file("set/a", f"{server_url}/file", digest).write_bytes(b"damaged")
    assert download_file("set/a", f"{server_url}/file", digest).read_bytes() == b"expected"
    (tmp_path / "file").write_bytes(b"changed")
    assert download_file("set/a", f"{server_url}/file", digest).read_bytes() == b"expected"
    for name in ("file", "absent"):
        with pytest.raises(MissingDataError, match=r"\$GEEP_DATA/set/b"):
            download_file("set/b", f"{server_url}/{name}", digest)
    assert [path.name for path in (tmp_path / "cache/downloads/set").iterdir()] == ["a"]


@pytest.fixture
def professions_path(tmp_path, monkeypatch):
    monkeypatch.setenv("GEEP_DATA", str(tmp_path))
    (tmp_path / "professions").mkdir()
    (tmp_path / "professions" / "gender_specific_full.json").write_text('["nun"]')
    return tmp_path / "professions" / "professions.json"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "is empty"),
        ("\n<!DOCTYPE html><html>", "is an HTML page"),
        ("404: Not Found", "is an HTTP error"),
        ("version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ('[["nurse", 0, 0], ["pil', "is truncated"),
        ('{"error": "rate limit"}', "is truncated or has the wrong format"),
    ],
)
def test_invalid_public_file_is_named(professions_path, content, message):
    professions_path.write_text(content)
    with pytest.raises(InputError, match=rf"professions\.json {message}"):
        load_professions("paper")


def test_modified_public_file_is_used_with_a_warning(professions_path, capsys):
    professions_path.write_text(json.dumps([["nurse", 0, 0], ["nun", 0, 0]]))
    assert load_professions("paper") == ["nurse"]
    assert f"{professions_path} differs from the published file" in capsys.readouterr().err


def test_pinned_checksums_match_the_public_files(real_data):
    expected = {
        name: source["sha256"] for name, source in load_resource("sources").items() if (real_data / name).exists()
    }
    assert expected
    assert {name: hash_file(get_public_file(name)) for name in expected} == expected


def test_offline_mode_downloads_nothing(server_url, tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"expected")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(MissingDataError, match="HF_HUB_OFFLINE"):
        download_file("set/a", f"{server_url}/file", hashlib.sha256(b"expected").hexdigest())
