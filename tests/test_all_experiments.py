"""The experiment notebooks from end to end, on tiny models and in this process."""

import json

import nbformat
import pytest
from execnb.shell import CaptureShell

from geep_nb.cli.parameters import list_experiments
from geep_nb.cli.runner import write_reports
from geep_nb.config.jobs import AuditConfig, DebiasConfig, StudyConfig
from geep_nb.models.tiny import create_tiny_model
from geep_nb.reporting.claims import STUDY_EXPERIMENTS


def run_in_process(experiment, config):
    """Do what `run_experiment` does, without the import time of a new kernel."""
    notebook = nbformat.read(list_experiments()[experiment], 4)
    notebook.metadata.papermill = {}
    shell = CaptureShell()
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", []):
            shell.user_ns.update(config.model_dump())
        elif cell.cell_type == "code":
            cell.outputs = nbformat.from_dict(list(shell.run(cell.source)))
            if shell.exc:
                raise shell.exc
    # execnb stores each output as a list of lines, which nbformat joins on reading.
    return write_reports(nbformat.reads(json.dumps(notebook), 4))


def read_results(output):
    return json.loads((output.path / "results.json").read_text())


def test_study_at_smoke_scale(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("geep_nb.cli.runner.run_experiment", run_in_process)
    output = run_in_process("study", StudyConfig(scale="smoke", out="study"))
    claims = read_results(output)["claims"]
    assert {claim["experiment"] for claim in claims} == set(STUDY_EXPERIMENTS)
    assert {claim["verdict"] for claim in claims} == {"not assessed"}
    assert [claim for claim in claims if claim["ours"] == "not measured"] == []
    for experiment in STUDY_EXPERIMENTS:
        assert "<img" in (output.path / experiment / "report.html").read_text()
        assert str(tmp_path) not in (output.path / experiment / "report.ipynb").read_text()
    # The eight experiments share their models, so each is trained once.
    assert len(list((tmp_path / "runs/store-smoke/models").iterdir())) == 14


@pytest.mark.parametrize("kind", ["masked_lm", "causal_lm", "embedder", "reranker", "classifier"])
def test_debias_and_audit_report_on_each_kind(kind, tmp_path):
    model = create_tiny_model("gpt2") if kind == "causal_lm" else create_tiny_model("bert", kind)
    sentences = tmp_path / "mine.txt"
    sentences.write_text("".join(f"The nurse said that she worked for {count} hours.\n" for count in range(12)))
    shared = {"professions": ["nurse", "taxi driver"], "sentences": sentences}
    debias_output = run_in_process(
        "debias", DebiasConfig(model=model, steps=2, batch_size=8, out=tmp_path / "a {0}", **shared)
    )
    debias_results = read_results(debias_output)
    assert debias_results["model_kind"] == kind
    assert debias_results["guarantee"]["holds"]
    assert debias_results["verdict"] in debias_output.summary

    benchmarks = "unseen" if kind.endswith("_lm") else "score_gap"
    config = AuditConfig(
        model=debias_output.path / "model", baseline=model, benchmarks=benchmarks, out=tmp_path / "audit", **shared
    )
    audit_output = run_in_process("audit", config)
    assert read_results(audit_output)["changes"]
    assert "<img" in (audit_output.path / "report.html").read_text()
