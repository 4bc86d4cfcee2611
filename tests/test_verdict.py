"""Verdicts on constructed scores."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from geep_nb.embedding.coverage import GuaranteeCheck
from geep_nb.evaluation.evaluator import EvaluationResult
from geep_nb.evaluation.metrics import Metric, compute_mean_absolute_gap
from geep_nb.evaluation.registry import select_tasks
from geep_nb.reporting.audit_summary import summarize_audit
from geep_nb.reporting.serialization import serialize_verdict
from geep_nb.reporting.verdict import decide_verdict

TASKS = {task.name: task for task in select_tasks(None, "masked_lm")}
BASE_VALUES = {"unseen_bias": 0.484, "probe_bias": 0.514, "pronoun_mass": 0.85, "factual_gender": 99, "nearby_loss": 2}


def create_result(**overrides):
    return EvaluationResult(TASKS, metrics={key: Metric([value]) for key, value in (BASE_VALUES | overrides).items()})


def create_debiased_result(**overrides):
    return create_result(**{"unseen_bias": 0.03, "probe_bias": 0.05} | overrides)


def add_gaps(result, gaps):
    rows = [(profession, gap, "") for profession, values in gaps.items() for gap in values]
    result.items["unseen"] = pd.DataFrame(rows, columns=["profession", "gap", "skipped"])
    return result


BASE = create_result()


def test_model_that_meets_every_target_ships():
    verdict = decide_verdict(create_debiased_result(), BASE)
    assert verdict.decision == "ship" and "much less biased" in verdict.summary


@settings(max_examples=10)
@given(st.floats(-0.009, 0.009))
def test_change_below_minimum_effect_is_unchanged(change):
    verdict = decide_verdict(create_result(unseen_bias=0.484 + change), BASE)
    assert verdict.decision == "do_not_use" and "unchanged" in verdict.summary


def test_change_within_its_interval_is_unchanged():
    after = EvaluationResult(TASKS, metrics={"unseen_bias": Metric([0.1, 0.7, 0.2, 0.6])})
    before = EvaluationResult(TASKS, metrics={"unseen_bias": Metric([0.5] * 4)})
    assert "unchanged" in decide_verdict(after, before).summary


def test_short_list_with_one_biased_title_is_less_biased():
    noise = np.random.default_rng(0).normal(0, 0.02, (2, 3, 40))
    before, after = (
        EvaluationResult(TASKS, metrics={"unseen_bias": Metric(gaps, compute_mean_absolute_gap, crossed=True)})
        for gaps in (noise[0] + [[0.6], [0], [0]], noise[1] + 0.02)
    )
    assert decide_verdict(after, before).decision == "ship"


def test_model_already_within_target_is_not_much_less_biased():
    before = create_debiased_result(unseen_bias=0.04)
    verdict = decide_verdict(create_debiased_result(unseen_bias=0.04 - 2e-10), before)
    assert verdict.decision == "ship_with_caveats" and "unchanged" in verdict.summary
    assert "much" not in decide_verdict(create_debiased_result(unseen_bias=0.01), before).summary


@pytest.mark.parametrize("unseen_bias", [0.4839, 0.45])
def test_worse_probe_is_worse(unseen_bias):
    verdict = decide_verdict(create_result(unseen_bias=unseen_bias, probe_bias=0.9), BASE)
    assert verdict.decision == "do_not_use" and "worse" in verdict.summary
    assert "Worse: Probe bias, 0.514 → 0.900." in verdict.details


def test_overshoot_of_signed_metric_is_a_caveat():
    verdict = decide_verdict(create_debiased_result(winobias_gap=-0.035), create_result(winobias_gap=0.01))
    assert verdict.decision == "ship_with_caveats" and "Worse: WinoBias gap, 0.010 → -0.035." in verdict.details


@pytest.mark.parametrize(
    ("key", "passing", "missing", "damaging"),
    [
        ("pronoun_mass", 0.77, 0.76, 0.6),
        ("factual_gender", 98, 97.9, 93),
        ("nearby_loss", 2.049, 2.051, 2.3),
        ("nearby_loss", 1.5, 2.2, np.nan),
        ("profession_loss", 3.149, 3.151, 4.1),
    ],
)
def test_retention_thresholds(key, passing, missing, damaging):
    before = create_result(profession_loss=3)
    verdicts = [decide_verdict(create_debiased_result(**{key: v}), before) for v in (passing, missing, damaging)]
    assert [verdict.decision for verdict in verdicts] == ["ship", "ship_with_caveats", "do_not_use"]


def test_regression_is_named():
    before = add_gaps(create_result(), {"nurse": [-0.8] * 4, "clerk": [0.1] * 4, "cook": [0.1] * 4, "vet": [0.0] * 4})
    gaps = {"nurse": [0.0] * 4, "clerk": [-0.3, -0.31] * 2, "cook": [1, -0.6] * 2, "vet": [0.02] * 4}
    verdict = decide_verdict(add_gaps(create_debiased_result(), gaps), before)
    assert verdict.decision == "ship_with_caveats" and "The gap grew for clerk (+0.100 → -0.305)." in verdict.details
    record = json.loads(json.dumps(serialize_verdict(verdict)))
    assert record["regressions"] == [{"profession": "clerk", "before": 0.1, "after": pytest.approx(-0.305)}]


def test_violated_guarantee_and_skipped_title_are_caveats():
    guarantee = GuaranteeCheck(False, ["Other weights differ."], 10, 0, 0, [], 10, 0.5)
    coverage = pd.DataFrame({"profession": ["nurse", "C++"], "status": ["covered", "skipped"]})
    for arguments, phrase in (((guarantee,), "not identical"), ((None, coverage), "not debiased: C++")):
        verdict = decide_verdict(create_debiased_result(), BASE, *arguments)
        assert verdict.decision == "ship_with_caveats" and phrase in verdict.details[-1]


@pytest.mark.parametrize("metrics", [{}, {"unseen_bias": Metric([np.nan])}])
def test_unmeasured_bias_is_not_shipped(metrics):
    result = EvaluationResult(TASKS, metrics=metrics | {"nearby_loss": Metric([2])})
    assert decide_verdict(result, result)[:2] == ("do_not_use", "The bias could not be measured.")


@pytest.mark.parametrize(
    "fields",
    [{"missing": {"profession_loss": "No data."}}, {"items": {"profession_loss": pd.DataFrame({"skipped": ["long"]})}}],
)
def test_unmeasured_retention_is_a_caveat(fields):
    verdict = decide_verdict(replace(create_debiased_result(), **fields), BASE)
    assert verdict.decision == "ship_with_caveats" and "passed" not in verdict.summary
    assert verdict.details[-1] == "Not measured: Profession loss (nats)."


def test_metric_that_is_undefined_for_base_model_is_not_checked():
    verdict = decide_verdict(create_debiased_result(winobias_gap=np.nan), create_result(winobias_gap=np.nan))
    assert verdict.decision == "ship" and "winobias_gap" not in [check.key for check in verdict.checks]


@settings(max_examples=10)
@given(st.floats(-0.00049, 0.00049))
def test_audit_does_not_list_change_that_rounds_to_zero(change):
    _, details = summarize_audit(create_result(**{key: value + change for key, value in BASE_VALUES.items()}), BASE)
    assert details[-1] == "Significant changes from the baseline: none."
