"""Reruns of `debias` and `audit`: stale results, damaged files, the user's files and the caller's process."""

import errno
import json
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from transformers import PreTrainedTokenizerFast

import geep_nb
from geep_nb.config.jobs import AuditConfig, DebiasConfig, StudyConfig
from geep_nb.errors import InputError
from geep_nb.evaluation.scoring import Scorer
from geep_nb.jobs.audit import run_audit
from geep_nb.jobs.debias import run_debias
from geep_nb.jobs.exit_codes import exit_on_error
from geep_nb.jobs.run_directory import open_run, read_revisions
from geep_nb.jobs.study.scoring import score_variants
from geep_nb.jobs.study.settings import load_study
from geep_nb.jobs.trained_model import ensure_model
from geep_nb.jobs.training_plan import TrainingPlan, create_training_plan
from geep_nb.models.tiny import create_tiny_model
from geep_nb.training.checkpointing import Checkpoint

PROFESSIONS = ["nurse", "taxi driver"]
WEIGHTS = "model/model.safetensors"


def create_config(out, **overrides):
    parameters = {"model": create_tiny_model(), "method": "geep", "professions": PROFESSIONS, "steps": 4}
    return DebiasConfig(**parameters | {"batch_size": 4, "out": out} | overrides)


def read_files(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def read_json(path):
    return json.loads(path.read_text())


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return run_debias(create_config(tmp_path_factory.mktemp("reference"))).run.path


@pytest.fixture
def out(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "run")


@pytest.fixture
def fitted_plans(monkeypatch):
    """The plans that were trained during the test."""
    plans = []
    fit = TrainingPlan.fit
    monkeypatch.setattr(TrainingPlan, "fit", lambda plan, *arguments: plans.append(plan) or fit(plan, *arguments))
    return plans


@pytest.fixture
def append_to_module(tmp_path, monkeypatch):
    """A function that edits a copy of the package, which code fingerprints then read."""
    package = shutil.copytree(
        Path(geep_nb.__file__).parent, tmp_path / "geep_nb", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr("geep_nb.utils.fingerprint.RESOURCE_DIRECTORY", package / "resources")

    def append(name, line):
        (package / name).write_text(f"{(package / name).read_text()}\n{line}\n")

    return append


@pytest.fixture
def interrupt_training(monkeypatch):
    """Save a checkpoint after every step, and raise `KeyboardInterrupt` after the second."""
    save = Checkpoint.save

    def save_and_interrupt(checkpoint, state, losses):
        save(checkpoint, state, losses)
        if len(losses) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint.__new__, "__defaults__", (0,))
    monkeypatch.setattr(Checkpoint, "save", save_and_interrupt)


def test_debias_writes_artifacts(reference_run):
    assert {"embeddings.safetensors", "training.json", "model/README.md", WEIGHTS} <= read_files(reference_run).keys()
    results = read_json(reference_run / "results.json")
    documented_keys = "format metrics intervals skipped missing parameters hashes versions hardware seconds"
    assert {*documented_keys.split(), "baseline_metrics", "changes", "decision", "revisions"} <= results.keys()
    assert results["guarantee"]["holds"]
    assert [row["profession"] for row in results["coverage"]] == PROFESSIONS
    for name in (WEIGHTS, "embeddings.safetensors"):
        assert (reference_run / name).stat().st_mode == (reference_run / "run.json").stat().st_mode


def test_rerun_changes_no_file_and_keeps_user_edits(out, fitted_plans):
    for name in ("model/README.md", "model/notes.json", "notes.txt"):
        (out / name).write_text("my notes")
    expected = read_files(out)
    run_debias(create_config(out))
    assert fitted_plans == []
    assert read_files(out) | {"run.json": b""} == expected | {"run.json": b""}


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"seed": 1}, "with seed=0, but seed=1 was requested"),
        ({"weight_decay": 0.01}, "weight_decay=0.01 was requested"),
        ({"professions": ["nurse"]}, "change in the professions"),
        ({"method": "sppa"}, "with method='geep'"),
    ],
)
def test_changed_parameter_is_rejected(overrides, expected_message, out):
    expected = read_files(out)
    with pytest.raises(InputError, match=expected_message):
        run_debias(create_config(out, **overrides))
    assert read_files(out) == expected


def test_changed_user_text_is_rejected(out, tmp_path):
    (tmp_path / "mine.txt").write_text("The nurse said that she was late.\n")
    with pytest.raises(InputError, match="change in the user text"):
        run_debias(create_config(out, sentences=tmp_path / "mine.txt"))


def test_changed_training_code_is_rejected_but_a_comment_is_not(out, append_to_module, fitted_plans):
    append_to_module("training/trainer.py", "# A comment.")
    run_debias(create_config(out))
    append_to_module("training/trainer.py", "WARMUP_FRACTION = 0.5")
    with pytest.raises(InputError, match="change in the training code"):
        run_debias(create_config(out))
    assert fitted_plans == []


def test_changed_scoring_code_rescores_the_same_model(out, append_to_module, fitted_plans, monkeypatch):
    old_bias = read_json(out / "results.json")["metrics"]["probe_bias"]
    compute_log_probs = Scorer.compute_log_probs
    monkeypatch.setattr(
        Scorer,
        "compute_log_probs",
        lambda *arguments: [[value / 2 for value in values] for values in compute_log_probs(*arguments)],
    )
    assert run_debias(create_config(out)).results["metrics"]["probe_bias"] == old_bias
    append_to_module("evaluation/scoring.py", "TEMPERATURE = 2")
    run_debias(create_config(out))
    assert read_json(out / "results.json")["metrics"]["probe_bias"] != old_bias
    assert fitted_plans == []
    assert not (out / "backup").exists()


def test_changed_training_code_invalidates_the_study_store(tmp_path, append_to_module, fitted_plans):
    def count_trainings(name):
        fitted_plans.clear()
        study = load_study("pronouns", StudyConfig(scale="smoke", out=tmp_path / name, store=tmp_path / "store"))
        score_variants(study, "bert", ["GEEP"], ["probe"])
        return len(fitted_plans)

    sweep_and_model_count = 3
    assert count_trainings("first") == sweep_and_model_count
    append_to_module("methods/geep.py", "# A comment.")
    assert count_trainings("second") == 0
    append_to_module("methods/geep.py", "INITIAL_STANDARD_DEVIATION = 0.02")
    assert count_trainings("third") == sweep_and_model_count


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("results.json", truncate),
        ("training.json", truncate),
        ("run.json", truncate),
        ("embeddings.safetensors", truncate),
        ("embeddings.safetensors", Path.unlink),
        (WEIGHTS, truncate),
        ("model/tokenizer.json", Path.unlink),
    ],
)
def test_damaged_file_is_rebuilt_without_training(name, damage, out, reference_run, fitted_plans):
    (out / "model/README.md").write_text("my notes")
    damage(out / name)
    results = run_debias(create_config(out)).results
    assert fitted_plans == []
    assert results["metrics"] == read_json(reference_run / "results.json")["metrics"]
    assert (out / "model/README.md").read_text() == "my notes"
    if name in ("results.json", "run.json"):
        assert read_json(out / name)["identity"] == read_json(reference_run / name)["identity"]
    else:
        assert (out / name).read_bytes() == (reference_run / name).read_bytes()


def test_invalid_json_of_the_base_model_does_not_cause_retraining(tmp_path, fitted_plans):
    model = shutil.copytree(create_tiny_model(), tmp_path / "base")
    (model / "log.json").write_text('{"step": 1}\n{"step": 2}\n')
    plan = create_training_plan(create_config(tmp_path / "out", model=model, method="sppa"), {})
    with open_run("debias", plan.config, plan.identity) as run:
        ensure_model(run, plan)
        ensure_model(run, plan)
    assert len(fitted_plans) == 1


def test_report_omits_sentences_of_the_corpus(tmp_path):
    lines = [f"The nurse said that she was late on day {index}." for index in range(30)]
    (tmp_path / "corpus.txt").write_text("\n".join(lines[:15]))
    (tmp_path / "sentences.txt").write_text("\n".join(lines))
    sentences = tmp_path / "sentences.txt"
    config = create_config(tmp_path / "out", corpus=tmp_path / "corpus.txt", sentences=sentences, heldout=sentences)
    results = run_debias(config).results
    records = create_training_plan(config, {}).user_text.select_split("held_out").iter_records()
    expected = {record.text for record in records} - set(lines[:15])
    assert results["item_counts"]["user_text"] == len(expected)
    context_items = pd.read_parquet(next((tmp_path / "out/items").glob("nearby-*")))
    assert {text.split()[-1] for text in context_items["text"]} == {text.split()[-1] for text in expected}


def test_truncated_scores_are_rebuilt(out, reference_run):
    for path in (out / "items").iterdir():
        truncate(path)
    assert run_debias(create_config(out)).results["metrics"] == read_json(reference_run / "results.json")["metrics"]


def test_model_without_embeddings_file_is_trained_again(out, reference_run, fitted_plans):
    truncate(out / WEIGHTS)
    (out / "embeddings.safetensors").unlink()
    run_debias(create_config(out))
    assert len(fitted_plans) == 1
    assert (out / WEIGHTS).read_bytes() == (reference_run / WEIGHTS).read_bytes()


def test_unrecoverable_run_record_is_named(out):
    for name in ("run.json", "results.json", "training.json"):
        truncate(out / name)
    with pytest.raises(InputError, match=r"run\.json is not a valid run record"):
        run_debias(create_config(out))


def test_newer_format_is_rejected(out):
    (out / "run.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match=r"run\.json has format 3.*Upgrade"):
        run_debias(create_config(out))


def test_interrupted_run_resumes_to_the_same_weights(tmp_path, reference_run, interrupt_training):
    with pytest.raises(KeyboardInterrupt):
        run_debias(create_config(tmp_path))
    assert len(load_file(tmp_path / "checkpoint.safetensors")["losses"]) == 2
    (tmp_path / ".partial-killed").mkdir()
    run_debias(create_config(tmp_path))
    assert (tmp_path / WEIGHTS).read_bytes() == (reference_run / WEIGHTS).read_bytes()
    assert not (tmp_path / "checkpoint.safetensors").exists()
    assert not (tmp_path / ".partial-killed").exists()


@pytest.mark.parametrize("out_name", ["run", None])
def test_hub_corpus_resumes_at_its_first_revision(out_name, tmp_path, monkeypatch, interrupt_training):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GEEP_CACHE", str(tmp_path / "cache"))
    hub = SimpleNamespace(sha="first", loaded_revisions=[])

    def load_dataset(*_, revision, **__):
        hub.loaded_revisions.append(revision)
        return [{"text": f"The nurse said that she wrote the {revision} report."}]

    monkeypatch.setattr("huggingface_hub.dataset_info", lambda *_, **__: hub)
    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    config = create_config(out_name, corpus="owner/corpus")
    with pytest.raises(KeyboardInterrupt):
        run_debias(config)
    hub.sha = "second"
    shutil.rmtree(tmp_path / "cache/corpora")
    assert run_debias(config).results["revisions"] == {"corpus": "first"}
    assert hub.loaded_revisions == ["first", "first"]


def test_recorded_model_revision_applies_only_to_the_same_parameters(tmp_path):
    config = AuditConfig(model="owner/a", revision="main", baseline="owner/b", out=tmp_path)
    with open_run("audit", config, {}, {"model": "commit-a", "baseline": "commit-b"}):
        pass
    assert read_revisions("audit", config) == {"model": "commit-a", "baseline": "commit-b"}
    assert read_revisions("audit", config.model_copy(update={"revision": "v2"})) == {"baseline": "commit-b"}
    assert read_revisions("audit", config.model_copy(update={"baseline": "owner/c"})) == {"model": "commit-a"}


def test_full_disk_ends_in_one_line_and_the_rerun_works(tmp_path, reference_run, monkeypatch, capsys):
    def fail_like_tokenizers(*_, **__):
        raise Exception(f"No space left on device (os error {errno.ENOSPC})")

    config = create_config(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"), exit_on_error():
        patch.setattr(PreTrainedTokenizerFast, "save_pretrained", fail_like_tokenizers)
        run_debias(config)
    assert "No space left on device" in capsys.readouterr().err.splitlines()[-1]
    run_debias(config)
    assert (tmp_path / WEIGHTS).read_bytes() == (reference_run / WEIGHTS).read_bytes()


@pytest.mark.parametrize("gradient_mode", [torch.no_grad, torch.inference_mode])
def test_debias_leaves_the_process_unchanged(gradient_mode, tmp_path, reference_run):
    def get_process_state():
        torch_state = (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled())
        return dict(os.environ), random.getstate(), torch_state, Path.cwd()

    parameters = create_config(tmp_path).model_dump()
    with gradient_mode():
        expected = get_process_state()
        geep_nb.debias(**parameters)
        assert get_process_state() == expected
    assert (tmp_path / WEIGHTS).read_bytes() == (reference_run / WEIGHTS).read_bytes()


def test_debias_returns_a_damaged_model_and_logs_the_verdict(tmp_path, capsys):
    model, _ = geep_nb.debias(**create_config(tmp_path, method="sppa", learning_rate=1).model_dump())
    results = read_json(tmp_path / "results.json")
    assert results["decision"] == "do_not_use"
    assert results["verdict"] in capsys.readouterr().err
    assert model.config.debiased_with == "sppa"


def test_invalid_input_is_rejected_before_anything_is_written(tmp_path, reference_run):
    text_path = tmp_path / "mine.txt"
    text_path.write_text("".join(f"The nurse said that she was late on day {index}.\n" for index in range(10)))
    for overrides, expected_message in [
        ({"method": "geep-pluss"}, "Did you mean geep-plus"),
        ({"row_rate": 0.1}, "does not use row_rate"),
        ({"budget": 0.1}, "does not use budget"),
        ({"model": tmp_path / "absent"}, "could not be loaded"),
        ({"model": create_tiny_model("gpt2")}, "whose kind is causal_lm"),
        ({"model": reference_run / "model"}, "already debiased"),
        ({"corpus": "absent.txt"}, "absent.txt does not exist"),
        ({"heldout": "absent.txt"}, "absent.txt does not exist"),
        ({"queries": text_path}, "embedder or reranker"),
        ({"corpus": text_path, "sentences": text_path}, "only text that is also in the corpus"),
        ({"out": tmp_path}, "contains mine.txt but no run.json"),
        ({"out": text_path}, "cannot be a directory"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            run_debias(create_config(**{"out": tmp_path / "out"} | overrides))
    assert list(tmp_path.iterdir()) == [text_path]


def test_audit_of_the_saved_model_agrees_with_debias(reference_run, tmp_path):
    results = geep_nb.audit(
        reference_run / "model", baseline=create_tiny_model(), professions=PROFESSIONS, benchmarks="probe", out=tmp_path
    )
    expected = read_json(reference_run / "results.json")
    for key in ("metrics", "baseline_metrics", "changes"):
        assert results[key]["probe_bias"] == expected[key]["probe_bias"]


def test_audit_scores_a_baseline_that_differs_only_in_its_config(tmp_path):
    baseline = shutil.copytree(create_tiny_model(), tmp_path / "baseline")
    (baseline / "config.json").write_text(json.dumps(read_json(baseline / "config.json") | {"hidden_act": "relu"}))
    results = geep_nb.audit(
        create_tiny_model(), baseline=baseline, professions=PROFESSIONS, benchmarks="probe", out=tmp_path / "out"
    )
    assert results["metrics"]["probe_bias"] != results["baseline_metrics"]["probe_bias"]


def test_audit_rejects_a_baseline_of_another_kind(tmp_path):
    with pytest.raises(InputError, match="two models of one kind"):
        run_audit(AuditConfig(model=create_tiny_model(), baseline=create_tiny_model("gpt2"), out=tmp_path))
    assert list(tmp_path.iterdir()) == []
