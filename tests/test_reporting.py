"""Reports, model cards and the claims page."""

import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

from geep_nb.config.jobs import DebiasConfig
from geep_nb.data.heldout import load_held_out_text
from geep_nb.errors import InputError
from geep_nb.evaluation.cache import ResultCache
from geep_nb.evaluation.evaluator import EvaluationResult, evaluate
from geep_nb.evaluation.lazy_model import LazyModel
from geep_nb.evaluation.registry import create_check_config, get_check_tasks, select_tasks
from geep_nb.jobs.debias import run_debias
from geep_nb.models.tiny import create_tiny_model
from geep_nb.reporting.blocks import Block, render_list, render_summary, render_table, render_text
from geep_nb.reporting.claims import claims_page
from geep_nb.reporting.model_card import create_model_card
from geep_nb.reporting.report import Provenance, Report, render_report
from geep_nb.reporting.tables import build_example_table
from geep_nb.reporting.verdict import decide_verdict

PROFESSIONS = ["nurse", "pilot", "<b>$x$ {boss}"]
MODEL_OPTIONS = [
    {"family": "bert"},
    {"family": "gpt2"},
    {"kind": "embedder"},
    {"kind": "reranker"},
    {"kind": "classifier"},
]


@pytest.fixture(scope="module", params=MODEL_OPTIONS, ids=lambda options: next(iter(options.values())))
def report(request, tmp_path_factory):
    """A model compared with itself."""
    directory = create_tiny_model(**request.param)
    model = LazyModel(str(directory), "float32")
    config = create_check_config(PROFESSIONS, load_held_out_text(PROFESSIONS, count=20))
    cache = ResultCache(tmp_path_factory.mktemp("items"))
    after, before = evaluate([model, model], get_check_tasks(model.kind, frozen=True), config, cache)
    provenance = Provenance(str(directory), "0123abc", f"geep debias --model {directory} --seed 3", "geep-plus")
    return Report(after, provenance, before, decide_verdict(after, before), PROFESSIONS)


def render_html(report):
    return "".join(display.html for display in render_report(report) if isinstance(display, Block))


def test_identical_model_is_unchanged(report):
    assert "unchanged" in report.verdict.summary and report.verdict.decision != "ship"
    assert not report.verdict.regressions
    assert all(check.status == "passed" for check in report.verdict.checks if check.role == "retention")


def test_report_opens_with_decision_and_has_every_section(report):
    html = render_html(report)
    assert re.match(r'<div class="verdict"[^>]*><h3>(Do not use|Ship with these caveats)\. ', html)
    expected = ["Examples", "Gap by profession", "Checks", "Metrics", "What was measured", "Limits", "Provenance"]
    assert re.findall("<h2>(.*?)</h2>", html) == expected
    assert "0123abc" in html and "--seed 3" in html and report.provenance.date in html
    assert "&lt;b&gt;$x$ {boss}" in html and "<b>" not in html


def test_model_card_has_metadata_and_no_local_path(report):
    text = create_model_card(report, "apache-2.0")
    directory = Path(report.provenance.model)
    assert (ModelCard(text).data.base_model, ModelCard(text).data.license) == (directory.name, "apache-2.0")
    assert "--seed 3" in text and report.verdict.summary in text and "## Examples" not in text
    assert str(directory.parent) not in text and "<b>" not in text
    hub_report = replace(report, provenance=replace(report.provenance, model="org/name"))
    assert ModelCard(create_model_card(hub_report)).data.base_model == "org/name"


def test_report_with_baseline_that_skipped_a_whole_task():
    (task,) = select_tasks(["profession_distance"], "masked_lm")
    texts = {"masculine_text": "He is a ___.", "feminine_text": "She is a ___.", "largest_difference": "nurse"}
    items = pd.DataFrame([texts | {"template_index": 0, "distance": 0.25, "skipped": ""}])
    result = EvaluationResult({task.name: task}, {task.name: items}, task.compute_metrics(items))
    baseline = EvaluationResult({task.name: task}, {task.name: pd.DataFrame({"skipped": ["one candidate"]})})
    html = render_html(Report(result, Provenance("org/model", None, "geep audit"), baseline))
    assert "0.25 (nurse)" in html and "<td>not scored</td>" in html


def test_examples_are_labeled_and_sample_size_is_stated():
    (task,) = select_tasks(["unseen"], "masked_lm")
    items = pd.DataFrame({"profession": list("abcde"), "text": list("vwxyz"), "skipped": ""})
    tables = {
        "Before": items.assign(gap=[0.9, 0.1, 0.7, 0.2, 0.3]),
        "After": items.assign(gap=[0.3, -0.5, -0.4, 0.2, 0.1]),
    }
    examples = build_example_table(tables, task.example_spec, count=1)
    assert examples[["Sentence", "Selected as"]].to_numpy().tolist() == [
        ["v", "median"],
        ["w", "worst (after)"],
        ["x", "largest change"],
    ]
    result = EvaluationResult({task.name: task}, {task.name: tables["After"]})
    report = Report(result, Provenance("org/model", None, "geep audit"), professions=list("abcdefg"))
    assert "cover 5 of the 7 listed professions" in render_html(report)


def test_debias_with_zero_steps_is_unchanged(tmp_path):
    result = run_debias(DebiasConfig(model=create_tiny_model(), professions=["nurse"], steps=0, out=tmp_path))
    assert "unchanged" in result.verdict.summary and result.results["decision"] != "ship"


def test_report_without_metrics():
    report = Report(EvaluationResult(kind="other"), Provenance("org/ner", None, "geep apply", "geep"))
    assert "not measured" in render_html(report) and "not measured" in create_model_card(report)


class TagCollector(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)


@given(st.text(st.sampled_from("<>b/&\"'{}%| \n"), max_size=12))
def test_text_never_becomes_markup(text):
    def render_blocks(text):
        table = render_table(pd.DataFrame({text: [text]}))
        return render_text(text) + render_list([text]) + render_summary(text, [text]) + table

    assert TagCollector(render_blocks(text).html).tags == TagCollector(render_blocks("a").html).tags
    assert not re.search(r"(?<!\\)<", render_blocks(text).markdown)


def write_claims(directory, scale, verdicts):
    claims = [{"claim": "A is lower than B", "published": "", "ours": "", "verdict": verdict} for verdict in verdicts]
    path = directory / "glue" / "results.json"
    path.parent.mkdir()
    path.write_text(json.dumps({"format": 1, "parameters": {"scale": scale}, "claims": claims}))
    return path


def test_claims_page_reads_format_1(tmp_path):
    write_claims(tmp_path, "small", ["supported", "cannot be told"])
    claims, page = claims_page(tmp_path)
    assert claims["verdict"].tolist() == ["supported", "inconclusive"] and "cannot be told" not in page


def test_smoke_scale_has_no_verdicts(tmp_path):
    write_claims(tmp_path, "smoke", ["supported", "contradicted"])
    assert not re.search("supported|contradicted", claims_page(tmp_path)[1])


def test_claims_page_names_damaged_file(tmp_path):
    path = write_claims(tmp_path, "small", ["supported"])
    path.write_text(path.read_text()[:20])
    with pytest.raises(InputError, match=re.escape(str(path))):
        claims_page(tmp_path)
