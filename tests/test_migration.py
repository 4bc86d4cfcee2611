"""Run directories that geep-nb 0.1.0 wrote, given as `out` with their original parameters."""

import json
import os
import shutil
from pathlib import Path

import pytest

import geep_nb
from geep_nb.config.jobs import DebiasConfig
from geep_nb.errors import InputError
from geep_nb.jobs.debias import run_debias
from geep_nb.jobs.migration import compute_profession_hashes
from geep_nb.jobs.training_plan import TrainingPlan

FIXTURES = Path(__file__).parent / "fixtures" / "format_1"


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "format_1"))


def read_json(path):
    return json.loads(Path(path).read_text())


def read_parameters(name):
    return read_json(FIXTURES / name / "results.json")["parameters"]


def assert_nothing_lost(name):
    """Assert that every file of the fixture is in its place, or, if it is a record, in the archive."""
    for path in filter(Path.is_file, (FIXTURES / name).rglob("*")):
        relative_path = path.relative_to(FIXTURES / name)
        is_archived = str(relative_path) in ("run.json", "results.json", "training.json")
        assert Path(name, "format_1" if is_archived else "", relative_path).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", ["run_bert", "run_roberta"])
def test_finished_run_is_reused(name, monkeypatch):
    monkeypatch.delattr(TrainingPlan, "fit")
    config = DebiasConfig(**read_parameters(name))
    result = run_debias(config)
    assert_nothing_lost(name)
    old_results = read_json(FIXTURES / name / "results.json")
    assert result.results["metrics"]["probe_bias"] == pytest.approx(old_results["metrics"]["probe_bias"], rel=1e-3)
    assert result.results["training"]["losses"] == old_results["training"]["losses"]
    assert result.results["guarantee"]["holds"]
    assert "trained by geep-nb 0.1.0" in result.report.notes[0]
    assert run_debias(config).results == result.results
    assert_nothing_lost(name)


@pytest.mark.parametrize(
    "overrides",
    [
        {"seed": 1},
        {"steps": 5},
        {"steps": None},
        {"budget": 0.5},
        {"professions": ["nurse"]},
        {"model": "base_roberta"},
    ],
    ids=str,
)
def test_changed_parameter_is_rejected(overrides):
    with pytest.raises(InputError, match=next(iter(overrides))):
        run_debias(DebiasConfig(**read_parameters("run_bert") | overrides))
    assert not Path("run_bert/format_1").exists()
    assert read_json("run_bert/run.json")["format"] == 1


def test_run_with_the_old_default_steps_is_reused(monkeypatch):
    monkeypatch.delattr(TrainingPlan, "fit")
    results = read_json("run_bert/results.json")
    results["parameters"]["steps"] = None
    Path("run_bert/results.json").write_text(json.dumps(results))
    assert run_debias(DebiasConfig(**results["parameters"])).results["training"]["settings"]["steps"] == 4


def test_truncated_model_is_rebuilt_from_format_1_embeddings(monkeypatch):
    monkeypatch.delattr(TrainingPlan, "fit")
    os.truncate("run_bert/model/model.safetensors", 100)
    results = run_debias(DebiasConfig(**read_parameters("run_bert"))).results
    assert results["guarantee"]["holds"]
    assert (
        Path("run_bert/backup/1/model/tokenizer.json").read_bytes()
        == (FIXTURES / "run_bert/model/tokenizer.json").read_bytes()
    )


def test_deleted_embeddings_file_is_named():
    Path("run_bert/embeddings.safetensors").unlink()
    with pytest.raises(InputError, match=r"embeddings\.safetensors is missing"):
        run_debias(DebiasConfig(**read_parameters("run_bert")))


def test_unfinished_run_resumes_from_its_checkpoint(capsys):
    config = DebiasConfig(
        model="base_bert",
        method="geep",
        professions=["nurse", "pilot", "X-ray technician"],
        corpus="corpus.txt",
        steps=4,
        batch_size=4,
        precision="float32",
        out="unfinished_geep",
    )
    losses = run_debias(config).results["training"]["losses"]
    assert "resumed at step 2" in capsys.readouterr().err
    # An uninterrupted run of 0.1.0 had these losses. Its last batch differs, since "X-ray" is now matched as typed.
    assert losses[:3] == pytest.approx([5.196884, 5.245801, 5.159110], rel=1e-4)
    assert len(losses) == 4


def test_unfinished_geep_plus_run_archives_its_checkpoint():
    Path("unfinished").mkdir()
    shutil.copy("run_bert/run.json", "unfinished")
    shutil.copy("unfinished_geep/checkpoint.safetensors", "unfinished")
    results = run_debias(DebiasConfig(**read_parameters("run_bert") | {"out": "unfinished"})).results
    assert results["training"]["version"] == geep_nb.__version__
    assert Path("unfinished/format_1/checkpoint.safetensors").exists()


def test_audit_is_scored_again():
    results = geep_nb.audit(**read_parameters("audit_bert"))
    assert_nothing_lost("audit_bert")
    assert results["format"] == 2
    expected = read_json(FIXTURES / "audit_bert/results.json")["baseline_metrics"]["probe_bias"]
    assert results["baseline_metrics"]["probe_bias"] == pytest.approx(expected, rel=1e-3)


def test_applied_model_is_kept():
    # On the base model, `apply` wrote the same model files as `debias`.
    shutil.copytree("run_bert/model", "apply_bert/model")
    geep_nb.apply(**read_parameters("apply_bert"))
    assert_nothing_lost("apply_bert")
    for path in (FIXTURES / "run_bert/model").iterdir():
        assert Path("apply_bert/model", path.name).read_bytes() == path.read_bytes()


def test_paper_list_has_its_format_1_hash(real_data):
    assert "8bb7386986b0aaf3ce8f337dcc24e5b03f3405ee09e4fd9102d672bd27044816" in compute_profession_hashes("paper")
