"""The speed job's bookkeeping, with the timings replaced by known values."""

import pytest

from geep_nb.config.jobs import SpeedConfig
from geep_nb.jobs import speed
from geep_nb.models.tiny import create_tiny_model
from geep_nb.timing.training import Timing

PEFT_SECONDS = {"float32": 8, "bfloat16 autocast": 3, "bfloat16 weights": 4}


@pytest.fixture
def timed_workloads(monkeypatch):
    workloads = []

    def return_known_timing(function, workload, tuned=None, precision="float32"):
        workloads.append(workload)
        return Timing(600, 1, 1) if function is speed.time_method else Timing(600, PEFT_SECONDS[precision], 4)

    monkeypatch.setattr(speed, "run_in_subprocess", return_known_timing)
    monkeypatch.setattr(speed, "list_baseline_precisions", lambda device: list(PEFT_SECONDS))
    return workloads


def run_main_case(output_directory, **parameters):
    model = create_tiny_model()
    return speed.run_speed(
        SpeedConfig(model=model, professions=["nurse"], parts="main", out=output_directory, **parameters)
    )


def test_tuned_baseline_uses_its_fastest_precision(timed_workloads, tmp_path):
    result = run_main_case(tmp_path)
    metrics = result.results["metrics"]
    assert (metrics["times_tuned_peft"], metrics["times_default_peft"]) == (3, 8)
    assert metrics["memory_share_of_tuned_peft"] == 0.25
    assert result.tables["training"]["precision"].tolist() == ["auto", "bfloat16 autocast", "float32"]
    assert "scoring_seconds" not in metrics


def test_rerun_reuses_timings_only_for_same_workload(timed_workloads, tmp_path):
    run_main_case(tmp_path, batch_size=4)
    timed_workloads.clear()
    run_main_case(tmp_path, batch_size=4)
    assert not timed_workloads
    run_main_case(tmp_path, batch_size=8)
    assert {workload.batch_size for workload in timed_workloads} == {8}
