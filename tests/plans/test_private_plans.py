"""Accuracy and option validation of plans with differential privacy, run in process."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score, roc_auc_score
from torch import nn

import researcher
from datasite.privacy import noise
from researcher import Describe, Privacy, StudyError, Training
from support.in_process import build_test_spec, run_plan_in_process
from support.patients import make_patients

FEATURES = ["age", "dose", "pressure", "ward"]
ROWS, TEST_ROWS = make_patients(6000), make_patients(4000, seed=1)


@pytest.fixture(autouse=True)
def deterministic_noise(monkeypatch):
    monkeypatch.setattr(noise, "draw_uniform", np.random.default_rng(0).random)


def test_private_model_learns_and_noisy_metrics_approximate_exact_ones(tmp_path):
    result = run_plan_in_process(
        Training("ill", FEATURES, privacy=Privacy(8), model="linear"), ROWS
    )
    expected = roc_auc_score(TEST_ROWS["ill"], result.predict(TEST_ROWS).probabilities[:, 1])
    assert expected > 0.85
    assert result.metrics["auroc"] == pytest.approx(expected, abs=0.06)
    low, high = result.intervals["auroc"]
    assert low < result.metrics["auroc"] < high < low + 0.1
    assert result.privacy == Privacy(8, 1e-6)
    assert sum(result.rows.values()) == pytest.approx(6000, rel=0.05)
    assert "epsilon 8 and delta 1e-06" in result.report(tmp_path / "report.html").read_text()
    loaded = researcher.load(result.save(tmp_path / "model"))
    assert (loaded.predict(TEST_ROWS).label == result.predict(TEST_ROWS).label).all()
    with pytest.raises(StudyError, match="does not release"):
        result.calibration  # noqa: B018


def test_a_private_regression_is_in_the_targets_unit_with_its_uncertainty():
    method = researcher.MCDropout(0.02, samples=4)
    plan = Training("cost", FEATURES, privacy=Privacy(8), model="linear", method=method)
    result = run_plan_in_process(plan, ROWS)
    predicted = result.predict(TEST_ROWS)
    assert r2_score(TEST_ROWS["cost"], predicted.mean) > 0.93
    rmse = np.sqrt(((predicted.mean - TEST_ROWS["cost"]) ** 2).mean())
    assert result.metrics["rmse"] == pytest.approx(rmse, abs=110)
    assert np.sqrt(predicted.aleatoric[0]) == pytest.approx(rmse, abs=110)


def test_a_private_description_is_near_that_of_the_pooled_rows():
    rows = make_patients(30_000)[["age", "pressure", "cost", "ward", "ill"]]
    rows.loc[::5, "pressure"] = np.nan
    rows["seen"] = pd.Timestamp("2015-01-01") + pd.to_timedelta(40 * rows["age"], "D")
    result = run_plan_in_process(Describe(privacy=Privacy(8), correlations=True), rows)
    numbers = ["age", "pressure", "cost"]
    expected, statistics = rows[numbers].describe(), ["mean", "std", "25%", "50%", "75%"]
    errors = (result.table.loc[statistics, numbers] - expected.loc[statistics]) / expected.loc[
        "std"
    ]
    assert errors.abs().max(axis=None) < 0.15
    assert result.table.loc["missing", "pressure"] == pytest.approx(
        6000, abs=6 * result.count_noise
    )
    assert abs(result.table.loc["mean", "seen"] - rows["seen"].mean()) < pd.Timedelta(days=30)
    assert result.categories["ward"]["west"] == pytest.approx(10_000, rel=0.03)
    np.testing.assert_allclose(
        result.correlations.loc[numbers, numbers], rows[numbers].corr(), 0, 0.1
    )


def test_each_person_counts_once_in_their_group_and_within_the_given_bounds():
    rows = pd.DataFrame({"who": [*range(3000), *[3000] * 3000], "x": [1.0, 500.0] * 3000})
    rows["group"] = np.where(rows["x"] > 1, "high", "low")
    plan = Describe(["x"], by="group", privacy=Privacy(8), bounds={"x": (0, 10)})
    table = run_plan_in_process(plan, rows, "who").table["x"].loc[["low", "high"]]
    np.testing.assert_allclose(table["count"], 1500, rtol=0.03)
    np.testing.assert_allclose(table["mean"], [1, 10], atol=0.3)


@pytest.mark.parametrize("target", ["ill", "cost"])
def test_statistic_dominated_by_noise_is_nan(target, tmp_path):
    privacy = Privacy(0.05)
    trained = run_plan_in_process(Training(target, ["age"], privacy=privacy, rounds=2), ROWS[:60])
    described = run_plan_in_process(Describe(["age"], privacy=privacy), ROWS[:60])
    assert np.isnan([*trained.metrics.values(), described.table.loc["mean", "age"]]).all()
    assert "undefined" in trained.report(tmp_path / "report.html", described).read_text()


class CustomModel(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"model": CustomModel}, "a custom model class.*Pass model='linear'"),
        ({"method": researcher.SNGP()}, "cover SNGP.*Use MCDropout"),
        ({"method": researcher.Ensemble(researcher.MFVI())}, "cover MFVI.*Use MCDropout"),
        ({"strategy": researcher.Scaffold()}, "cover Scaffold.*Omit `strategy`"),
        ({"per_site": True}, "cover per_site.*Omit `per_site`"),
        ({"optimizer": "adam"}, "pass strategy=FedAdam"),
        ({"privacy": 3}, r"must be a researcher.Privacy\("),
        ({"privacy": Privacy(0)}, "epsilon"),
        ({"privacy": Privacy(1, delta=0.5)}, "delta"),
        ({"privacy": None, "bounds": {"age": (0, 1)}}, "Pass both"),
        ({"bounds": {"age": (90, 20)}}, "'age' has the bounds"),
        ({"bounds": {"age": (0, np.inf)}}, "bounds=.* is not allowed"),
        ({"bounds": {"ward": (0, 1)}}, "'ward' is named in `bounds`"),
    ],
)
def test_unsupported_privacy_option_is_rejected_with_a_remedy(options, pattern):
    with pytest.raises(StudyError, match=pattern):
        build_test_spec(Training("ill", FEATURES, **{"privacy": Privacy(3)} | options), ROWS[:300])


def test_a_column_with_no_published_range_needs_bounds():
    with pytest.raises(StudyError, match=r"no published range.*bounds=\{'dose'"):
        build_test_spec(Describe(["dose"], privacy=Privacy(3)), ROWS[:15])
