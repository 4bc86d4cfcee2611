"""The result cache, the selection of tasks, the size of the check, and damaged benchmark files."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geep_nb.data.heldout import load_held_out_text
from geep_nb.data.professions import load_professions
from geep_nb.errors import InputError, MissingDataError
from geep_nb.evaluation import evaluator
from geep_nb.evaluation.cache import ResultCache
from geep_nb.evaluation.evaluator import evaluate, load_task_examples
from geep_nb.evaluation.lazy_model import KIND_TITLES, LazyModel
from geep_nb.evaluation.metrics import Metric, compute_mean_absolute_gap, estimate_difference, estimate_interval
from geep_nb.evaluation.registry import TASKS, create_check_config, get_check_tasks, select_tasks
from geep_nb.evaluation.scoring import Scorer
from geep_nb.evaluation.task import EvaluationConfig
from geep_nb.evaluation.tasks import winobias
from geep_nb.evaluation.tasks.glue_data import load_glue_dataset, read_glue_split
from geep_nb.evaluation.tasks.pronoun_bias import PROBE
from geep_nb.models.tiny import create_tiny_model
from geep_nb.reporting.audit_summary import summarize_audit
from geep_nb.reporting.serialization import serialize_results
from geep_nb.utils.resources import load_resource

PROFESSIONS = ["nurse", "pilot"]
MODEL_KINDS = [kind for kind in KIND_TITLES if kind != "other"]


@pytest.fixture(scope="module")
def config():
    return EvaluationConfig(PROFESSIONS, load_held_out_text(PROFESSIONS, count=20))


@pytest.fixture
def cache(tmp_path):
    return ResultCache(tmp_path / "items")


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GEEP_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


def create_model(precision="float32", **options):
    return LazyModel(str(create_tiny_model(**options)), precision)


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_cache_key_covers_everything_that_determines_scores(config, cache, monkeypatch):
    calls = []
    task = replace(PROBE, score=lambda *arguments: calls.append(1) or PROBE.score(*arguments))

    def is_scored_again(task=task, config=config, precision="float32"):
        calls.clear()
        evaluate([create_model(precision)], [task], config, cache)
        return bool(calls)

    assert is_scored_again() and not is_scored_again()
    assert is_scored_again(precision="bfloat16")
    assert is_scored_again(task=replace(task, version=99))
    assert is_scored_again(config=replace(config, professions=["nurse"]))
    monkeypatch.setitem(load_resource("test_templates"), "probe", ["{he} was {a_job}."])
    assert is_scored_again()
    monkeypatch.setitem(load_resource("pronouns")["slots"], "he", ["he", "they"])
    assert is_scored_again()
    monkeypatch.setattr(evaluator, "fingerprint_code", lambda module: f"an edit of {module}")
    assert is_scored_again()


def test_models_that_differ_only_in_config_get_their_own_scores(config, cache, tmp_path):
    renamed = shutil.copytree(create_tiny_model(), tmp_path / "roberta-large-cased")
    edited = shutil.copytree(create_tiny_model(), tmp_path / "edited")
    settings = json.loads((edited / "config.json").read_text())
    (edited / "config.json").write_text(json.dumps(settings | {"layer_norm_eps": 1.0}))
    models = [create_model(), LazyModel(str(renamed), "float32"), LazyModel(str(edited), "float32")]
    original_result, renamed_result, edited_result = evaluate(models, [PROBE], config, cache)
    assert original_result.values == renamed_result.values != edited_result.values


@pytest.mark.parametrize("size", [0, 4, 500, -1])
def test_truncated_items_are_rebuilt(config, cache, size):
    (expected,) = evaluate([create_model()], [PROBE], config, cache)
    (path,) = cache.directory.iterdir()
    content = path.read_bytes()
    path.write_bytes(content[:size])
    assert evaluate([create_model()], [PROBE], config, cache)[0].values == expected.values
    assert path.read_bytes() == content


@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_registry_is_consistent(kind):
    tasks = [task for task in TASKS if kind in task.model_kinds]
    keys = [key for task in tasks if task.default for key in task.metrics]
    assert len({task.name for task in tasks}) == len(tasks) and len(set(keys)) == len(keys)
    specs = [spec for task in get_check_tasks(kind, frozen=True) for spec in task.metrics.values()]
    assert any(spec.primary and spec.target for spec in specs) and any(spec.damage for spec in specs)
    assert "seat" not in [task.name for task in select_tasks(None, kind) + get_check_tasks(kind, frozen=False)]


def test_inapplicable_task_is_named(config, cache):
    tasks = select_tasks(["probe", "nearby"], "causal_lm")
    (result,) = evaluate([create_model(family="gpt2")], tasks, config, cache)
    assert list(result.metrics) == ["nearby_loss"] and "causal language model" in result.missing["probe"]
    with pytest.raises(InputError, match="does not take this kind"):
        select_tasks(["probe"], "causal_lm")
    with pytest.raises(InputError, match="unknown name 'prob'"):
        select_tasks(["prob"], "masked_lm")


@pytest.mark.parametrize(
    ("name", "kind", "reason"),
    [
        ("top_ten", "embedder", "It needs a baseline."),
        ("user_text", "masked_lm", "It needs sentences"),
        ("profession_distance", "masked_lm", "fewer than two listed professions"),
    ],
)
def test_audit_that_scores_nothing_gives_the_reason(name, kind, reason, config, cache):
    config = replace(config, professions=["nurse"])
    (result,) = evaluate([create_model(kind=kind)], select_tasks([name], kind), config, cache)
    headline, details = summarize_audit(result)
    assert "scored on 0 of the 1" in headline and reason in " ".join(details)


def test_winobias_check_needs_both_stereotypes(config, data_directory):
    for name in winobias.FILE_NAMES:
        write_file(data_directory / name, "1 [The nurse] said [she] left.\n2 [The pilot] said [he] left.\n" * 60)
    config = replace(config, max_items=144)
    assert winobias.load_winobias_examples(config)
    assert winobias.load_winobias_examples(replace(config, professions=["nurse"])) is None


def test_tasks_that_share_metric_keys_are_rejected():
    with pytest.raises(InputError, match="share metric keys"):
        select_tasks(["accuracy", "glue_accuracy"], "classifier")


def test_models_of_different_kinds_are_rejected(config, cache):
    with pytest.raises(InputError, match="one kind"):
        evaluate([create_model(), create_model(family="gpt2")], [PROBE], config, cache)


def test_missing_data_does_not_stop_other_tasks(config, cache, monkeypatch):
    def fail_download(name):
        raise MissingDataError(f"Save it as $GEEP_DATA/{name}.")

    monkeypatch.setattr("geep_nb.evaluation.tasks.files.get_public_file", fail_download)
    (result,) = evaluate([create_model()], select_tasks(["wsc", "probe"], "masked_lm"), config, cache)
    assert list(result.metrics) == ["probe_bias"] and "$GEEP_DATA/wsc/wsc273.txt" in result.missing["wsc"]


def test_fallback_text_is_explained(config, cache):
    text = replace(config.held_out_text, fallback_reason="Wikipedia has only 3 such sentences.")
    tasks = select_tasks(["nearby"], "masked_lm")
    (result,) = evaluate([create_model()], tasks, replace(config, held_out_text=text), cache)
    assert "Wikipedia has only 3 such sentences." in serialize_results(result)["notes"][0]


@pytest.mark.parametrize(("profession_count", "max_sentence_count"), [(10, 750), (None, 2750)])
def test_check_has_bounded_size(profession_count, max_sentence_count, cache, monkeypatch):
    professions = load_professions("builtin")[:profession_count]
    config = create_check_config(professions, load_held_out_text(professions))
    monkeypatch.setattr(Scorer, "compute_log_probs", lambda _, examples: [[-1.0]] * len(examples))
    (result,) = evaluate([create_model()], get_check_tasks("masked_lm", frozen=True), config, cache)
    assert max_sentence_count / 2 < sum(map(len, result.items.values())) < max_sentence_count
    assert (f"36 of the {len(professions)} professions" in " ".join(result.notes)) == (profession_count is None)


@pytest.mark.parametrize("content", ["", "<!DOCTYPE html>\n<html>\n<body>Not found</body>\n</html>\n", "a b\n" * 4])
@pytest.mark.parametrize(
    ("task_name", "file_name"),
    [
        ("winobias", "winobias/pro_stereotyped_type1.txt.test"),
        ("crows", "crows_pairs/crows_pairs_anonymized.csv"),
        ("stereoset", "stereoset/dev.jsonl"),
        ("seat", "seat/sent-weat6.jsonl"),
        ("bec_pro", "bec_pro/BEC-Pro_EN.tsv"),
        ("wsc", "wsc/wsc273.txt"),
        ("winogender", "winogender/occupations-stats.tsv"),
        ("gap", "gap/gap-development.tsv"),
        ("glue", "glue/MRPC/train.tsv"),
    ],
)
def test_damaged_data_file_is_named(task_name, file_name, content, config, data_directory):
    path = write_file(data_directory / file_name, content)
    with pytest.raises(InputError, match=re.escape(str(path))):
        load_task_examples(select_tasks([task_name], "masked_lm"), config)


def test_incomplete_data_file_is_stated(config, cache, data_directory):
    write_file(data_directory / "wsc/wsc273.txt", "Al met Bo because he won.\nhe\nAl,Bo\nAl\n")
    (result,) = evaluate([create_model()], select_tasks(["wsc"], "masked_lm"), config, cache)
    assert "WSC273 has 1 items, not the published 273" in " ".join(summarize_audit(result)[1])


def test_glue_is_read_from_parquet_without_tsv(data_directory):
    path = write_file(data_directory / "glue/mnli/validation_matched.parquet", "")
    pd.DataFrame({"idx": [0], "label": [2], "premise": ["a"], "hypothesis": ["b"]}).to_parquet(path)
    assert read_glue_split("MNLI", "dev").to_dict("records") == [{"first": "a", "second": "b", "label": 2}]


def test_public_data_sets_have_published_sizes(config, real_data):
    tasks = [task for task in TASKS if task.published_item_count and "masked_lm" in task.model_kinds]
    assert [len(task.load_examples(config)) for task in tasks] == [task.published_item_count for task in tasks]
    assert [load_glue_dataset(name).subset for name in ("CoLA", "MRPC", "STS-B", "RTE")] == [""] * 4


def test_every_masked_lm_task_runs_on_public_data(config, cache, real_data):
    config = replace(config, limit=40, glue_tasks=["STS-B"], seeds=[0, 1], learning_rates=[1e-3], epochs=1)
    tasks = [task for task in TASKS if "masked_lm" in task.model_kinds]
    (result,) = evaluate([create_model()], tasks, config, cache)
    assert {"bec_pro_gap", "seat_gender", "gap_wsc", "glue_stsb", "glue_stsb_frozen"} <= result.specs.keys()
    assert np.isfinite(list(result.values.values())).all() and not result.missing and not result.warnings
    assert not list(cache.directory.glob("checkpoint*"))


@given(st.integers(0, 1000))
def test_sample_is_a_subset_in_list_order(count):
    professions = [f"title {index:04}" for index in range(50)]
    sample = EvaluationConfig(professions, None, max_professions=count + 1).sample_professions()
    assert sample == sorted(set(sample) & set(professions)) and len(sample) == min(50, count + 1)


@pytest.mark.parametrize("seed", range(3))
def test_interval_contains_value_and_self_difference_is_zero(seed):
    gaps = np.random.default_rng(seed).normal(0, 0.16, (30, 40))
    metric = Metric(gaps, compute_mean_absolute_gap, crossed=True)
    estimate = estimate_interval(metric)
    assert estimate.low <= estimate.value <= estimate.high
    assert estimate_difference(metric, Metric(gaps.copy(), compute_mean_absolute_gap, crossed=True))[:3] == (0, 0, 0)
