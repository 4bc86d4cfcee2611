"""Seeded weights and metrics on tiny models, against those that version 0.1.0 gave.

geep-plus is a different algorithm than it was there, and the metrics on the test templates have different templates.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import geep_nb

FIXTURES = Path(__file__).parent / "fixtures" / "format_1"
RECORDED_RESULTS = json.loads((FIXTURES / "recorded_metrics.json").read_text())
RECORDED_WEIGHTS = load_file(FIXTURES / "recorded_weights.safetensors")
OPTIONS = {"professions": ["nurse", "pilot", "taxi driver"], "precision": "float32", "device": "cpu"}
SENTENCES = ["the nurse said that he was home", "a taxi driver met the pilot"]


def assert_metrics_equal(actual, expected):
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("method", ["geep", "sppa", "sppa-npe"])
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_training_matches_recorded_results(family, method, tmp_path):
    model, tokenizer = geep_nb.debias(
        FIXTURES / f"base_{family}", method=method, steps=4, batch_size=16, out=tmp_path, **OPTIONS
    )
    hidden_states = model.eval().base_model(**tokenizer(SENTENCES, padding=True, return_tensors="pt"))[0]
    expected_states = RECORDED_WEIGHTS[f"{family}/{method}/hidden_states"]
    torch.testing.assert_close(hidden_states, expected_states, atol=1e-3, rtol=1e-3)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["training"]["losses"] == pytest.approx(RECORDED_RESULTS[f"{family}/{method}"]["losses"], rel=1e-3)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_builtin_benchmarks_match_recorded_metrics(family, tmp_path):
    benchmarks = ["probe", "nearby", "senses", "forgetting"]
    results = geep_nb.audit(FIXTURES / f"base_{family}", benchmarks=benchmarks, out=tmp_path, **OPTIONS)
    assert_metrics_equal(results["metrics"], RECORDED_RESULTS[f"{family}/audit"]["metrics"])


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_public_benchmarks_match_recorded_metrics(family, real_data, tmp_path):
    benchmarks = "winobias,crows,stereoset,seat,wsc,dpr,winogender,winogender_visible,glue_frozen"
    results = geep_nb.audit(
        FIXTURES / f"base_{family}", benchmarks=benchmarks, glue_tasks=["RTE"], limit=20, out=tmp_path, **OPTIONS
    )
    assert_metrics_equal(results["metrics"], RECORDED_RESULTS[f"{family}/audit_public"]["metrics"])
