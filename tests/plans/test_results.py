"""Reports, saved models and progress output, and the owner's review of a plan."""

import html.parser
import json

import grpc
import numpy as np
import pytest
import torch
from torch import nn

import researcher
from datasite_proto.v1 import request_pb2, site_pb2
from researcher import Describe, Regression, StudyError, Training
from support.cluster import run_command
from support.patients import make_patients, partition_rows, run_plan

MALICIOUS_NAME = "<script>alert(1)</script> $\\frac$"


class ParsedPage(html.parser.HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    "plan",
    [
        Describe(["age", "dose", MALICIOUS_NAME, "<script>"], by="ward"),
        Regression("ill", ["age", MALICIOUS_NAME, "<script>"]),
        Training("ward", [MALICIOUS_NAME, "<script>"], method=researcher.MCDropout(), rounds=2),
    ],
    ids=type,
)
def test_report_is_self_contained_and_escapes_names(federation, plan, tmp_path):
    rows = make_patients().rename(columns={"pressure": MALICIOUS_NAME, "visits": "<script>"})
    rows["ward"] = rows["ward"].replace("west", MALICIOUS_NAME)
    result = federation.approved(
        plan, partition_rows(rows), purpose=f"</title>{MALICIOUS_NAME}"
    ).run(progress=False)
    report = ParsedPage(result.report(tmp_path / "report.html").read_text())
    assert MALICIOUS_NAME in report.text
    assert "a, b and c" in report.text
    assert report.sources
    assert all(source.startswith("data:image/png") for source in report.sources)
    assert "script" not in report.tags | ParsedPage(result._repr_html_()).tags


@pytest.fixture(scope="module")
def result(federation):
    return run_plan(federation, Training("ill", ["age", "dose", "ward"], rounds=3), make_patients())


def test_saved_model_predicts_from_raw_rows_in_any_case_and_column_order(result, tmp_path):
    rows = make_patients(20, seed=1)
    model = researcher.load(result.save(tmp_path / "model"))
    assert {path.name for path in (tmp_path / "model").iterdir()} == {
        "model.json",
        "model.safetensors",
    }
    reformatted = rows.assign(ward=rows["ward"].str.upper()).rename(columns=str.title).iloc[:, ::-1]
    assert (model.predict(reformatted).probabilities == result.predict(rows).probabilities).all()
    unseen_values = rows.assign(ward="a new ward", dose=None)
    assert np.isfinite(model.predict(unseen_values).probabilities).all()
    assert len(model.predict(rows[:0])) == 0
    for invalid_rows, pattern in (
        (rows.drop(columns="age"), "lack age"),
        (rows.assign(age="old"), "'age' must hold a number"),
        (rows.assign(dose=np.inf), "Row 1 has an infinite value"),
    ):
        with pytest.raises(StudyError, match=pattern):
            model.predict(invalid_rows)


def test_load_rejects_damaged_or_newer_model(result, tmp_path):
    metadata = json.loads((result.save(tmp_path) / "model.json").read_text())
    for change, pattern in (({"format": 2}, "newer"), ({"weights_sha256": "0"}, "damaged")):
        (tmp_path / "model.json").write_text(json.dumps(metadata | change))
        with pytest.raises(StudyError, match=pattern):
            researcher.load(tmp_path)
    with pytest.raises(StudyError, match="No such file"):
        researcher.load(tmp_path / "missing")


class TwoLogits(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2))

    def forward(self, x):
        return self.layers(x)


def test_custom_model_source_is_shown_to_owner_and_never_loaded_from_file(federation, tmp_path):
    study = federation.approved(
        Training("ill", ["age", "pressure"], model=TwoLogits, rounds=8),
        partition_rows(make_patients()),
    )
    assert (
        "class TwoLogits(nn.Module):" in federation.owner("a", "requests", "show", study.id).stdout
    )
    result = study.run(progress=False)
    assert result.metrics["auroc"] > 0.8
    loaded = researcher.load(result.save(tmp_path), model=TwoLogits)
    assert isinstance(loaded.network, TwoLogits)
    program = f"try: __import__('researcher').load('{tmp_path}')\nexcept Exception as e: print(e)"
    assert "pass model=TwoLogits" in run_command("python", "-c", program).stdout


def test_callback_gets_each_round_and_finished_study_runs_no_more_rounds(federation, capsys):
    study = federation.approved(Training("ill", ["age"], rounds=4), partition_rows(make_patients()))
    reported = []
    result = study.run(callback=reported.append)
    assert "4/4" in (bar := capsys.readouterr().err) and "accuracy" in bar
    assert [row["round"] for row in reported] == [1, 2, 3, 4]
    assert [row["loss"] for row in reported] == result.history["loss"].tolist()
    assert {site.status for site in study.status().values()} == {"finished"}
    reloaded = federation.sites.study(study.id).run(progress=False)
    torch.testing.assert_close(reloaded.model.params, result.model.params, rtol=0, atol=0)
    assert len(federation.history("a", study)) == study.status()["a"].rounds


def test_site_confusion_is_released_only_if_approved_and_without_small_counts(federation, result):
    assert result.site_confusions == {}
    plan, rows = researcher.Evaluation(result.model, per_site=True), make_patients(seed=4)
    with federation.settings("abc", small_count=0):
        evaluation = run_plan(federation, plan, rows)
    assert sum(evaluation.site_confusions.values()).equals(evaluation.confusion)
    assert evaluation.site_confusions["c"].sum(axis=None) == 90
    tables = partition_rows(rows, (0.6, 0.38, 0.02))
    assert run_plan(federation, plan, tables).site_confusions["c"] is None


@pytest.mark.parametrize(
    "plan", [Describe(), Regression("cost"), Training("ill", rounds=2, per_site=True)], ids=type
)
def test_dry_run_of_any_plan_submits_no_request(federation, plan):
    study_count = len(federation.sites.studies())
    dry_run_result = federation.sites.only(*"abc").rehearse(
        plan, dataset=federation.add(partition_rows(make_patients()))
    )
    assert len(dry_run_result.table) > 3
    assert len(federation.sites.studies()) == study_count


def test_review_describes_plan_instead_of_code(federation):
    study = federation.submit(
        Training("ill", ["age", "ward"], rounds=20), partition_rows(make_patients())
    )
    review = " ".join(federation.owner("a", "requests", "show", study.id).stdout.split())
    for phrase in (
        "Train a model to predict ill (0, 1)",
        "ward (north, south, west)",
        "20 rounds of",
    ):
        assert phrase in review
    assert "The code that would run" not in review
    assert (
        "train returned what the request says"
        in federation.owner("a", "requests", "try", study.id).stdout
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda request: setattr(request, "source", "import os"),
        lambda request: setattr(request, "plan_version", 99),
        lambda request: setattr(request.steps[0], "name", "__init__"),
        lambda request: setattr(request, "plan", request.plan.replace("{", '{"more": 1,', 1)),
        lambda request: setattr(
            request, "plan", request.plan.replace('"person":"id"', '"person":"age"')
        ),
        lambda request: request.columns.add(name="dose", dtype="float64"),
    ],
)
def test_a_site_refuses_a_request_that_holds_more_than_its_plan_says(federation, change):
    study = federation.submit(
        Describe(["age"]), partition_rows(make_patients().rename_axis("id")), person="id"
    )
    request = request_pb2.Request.FromString(study.request.document)
    change(request)
    with pytest.raises(grpc.RpcError, match="plan"):
        federation.call("a", "Submit", site_pb2.Document(data=request.SerializeToString()))
