"""The uncertainty methods, run through real daemons."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.datasets import load_digits, make_moons
from sklearn.metrics import roc_auc_score
from torch import nn

import researcher
from datasite import Contribution, layers
from datasite.models import sngp
from researcher import MFVI, SNGP, Ensemble, Evaluation, MCDropout, Training
from support.patients import make_patients, partition_rows, run_plan

FEATURES = ["age", "pressure", "ward"]
METHODS = [
    MCDropout(),
    MFVI(),
    SNGP(features=128),
    Ensemble(members=2),
    Ensemble(MFVI(), members=2),
]


def load_digit_arrays():
    dataset = load_digits()
    return {"image": dataset.images / 16, "digit": dataset.target}


def test_federated_mfvi_on_a_linear_model_reaches_the_pooled_mean_field_optimum(federation):
    """The prior is strong, so the test fails if it is counted once per site."""
    rows = (
        make_patients(100)
        .sort_values("age")
        .assign(mixed=lambda rows: rows["age"] + rows["pressure"])
    )
    method = MFVI(prior=0.15, noise=400.0, start=0.1)
    options = {
        "rounds": 30,
        "epochs": 30,
        "batch_size": 100,
        "learning_rate": 0.01,
        "test_share": 0,
    }
    model = run_plan(
        federation,
        Training("cost", ["age", "mixed"], model="linear", method=method, **options),
        rows,
    ).model
    x = np.column_stack([model.encode(rows), np.ones(100)])
    y, noise = stats.zscore(rows["cost"]), (400 / rows["cost"].std(ddof=0)) ** 2
    precision = x.T @ x / noise + np.eye(3) / 0.15**2
    means, log_stds = (
        np.append(*(model.params[f"0.{part}.{name}"] for name in ("weight", "bias")))
        for part in ("mean", "log_std")
    )
    np.testing.assert_allclose(means, np.linalg.solve(precision, x.T @ y / noise), atol=0.01)
    np.testing.assert_allclose(np.exp(log_stds), precision.diagonal() ** -0.5, rtol=0.08)


def compute_features_and_outputs(model, rows):
    head = sngp.get_head(model.network)
    with torch.no_grad(), sngp.capture_inputs(head) as hidden:
        outputs = model.network(model.encode(rows))
        return head.features(*hidden).double().numpy(), outputs.double().numpy()[:, 0]


def test_the_summed_precision_equals_the_pooled_precision(federation):
    rows = make_patients()
    model = run_plan(
        federation,
        Training("ill", FEATURES, method=SNGP(features=128, ridge=2), rounds=3, test_share=0),
        rows,
    ).model
    features, logits = compute_features_and_outputs(model, rows)
    curvature = np.maximum(stats.logistic.pdf(logits), sngp.MIN_CURVATURE)
    root = np.linalg.inv(sngp.get_head(model.network).whitener.double())
    np.testing.assert_allclose(
        root @ root.T, (features.T * curvature) @ features + 2 * np.eye(128), atol=2e-3
    )


def test_an_sngp_regression_equals_the_exact_gaussian_process_on_its_features(federation):
    rows = make_patients(300)
    test_rows = make_patients(50, seed=1).assign(age=np.linspace(-100, 200, 50))
    plan = Training("cost", FEATURES, method=SNGP(features=256, ridge=1), rounds=3, test_share=0)
    model, target_std = run_plan(federation, plan, rows).model, rows["cost"].std(ddof=0)
    train_phi, test_phi = (
        compute_features_and_outputs(model, rows)[0],
        compute_features_and_outputs(model, test_rows)[0],
    )
    prediction = model.predict(test_rows)
    weights = np.linalg.solve(
        train_phi @ train_phi.T + model.noise * np.eye(300), train_phi @ test_phi.T
    )
    variance = np.diag(test_phi @ test_phi.T - test_phi @ train_phi.T @ weights)
    np.testing.assert_allclose(prediction.epistemic, target_std**2 * variance, rtol=1e-3)
    np.testing.assert_allclose(
        prediction.mean,
        (rows["cost"] - rows["cost"].mean()) @ weights + rows["cost"].mean(),
        atol=0.1,
    )
    assert prediction.aleatoric**0.5 == pytest.approx(100, rel=0.15)  # make_patients' noise in cost


class HeadFirst(nn.Module):
    """Declares its output layer before its hidden layer."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.head, self.body = nn.Linear(16, outputs), nn.Linear(inputs, 16)

    def forward(self, x):
        return self.head(self.body(x).relu())


def test_last_layer_is_chosen_by_call_order(federation):
    sites, dataset = federation.sites.only(*"abc"), federation.add(partition_rows(make_patients()))

    def train_network(method):
        plan = Training("ill", FEATURES, model=HeadFirst, method=method, rounds=1, test_share=0)
        return sites.rehearse(plan, dataset=dataset, progress=False).model.network

    assert isinstance(train_network(SNGP(features=16)).head[-1], layers.RandomFeatureHead)
    assert [
        name for name, module in train_network(MCDropout()).named_modules() if "dropout" in name
    ] == ["body.dropout"]


class CustomMLP(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(
            nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, outputs)
        )


@pytest.mark.parametrize("model", [None, CustomMLP])
def test_sngp_variance_detects_distant_rows_at_any_feature_scale(federation, model):
    points, labels = make_moons(600, noise=0.1, random_state=0)
    rows = pd.DataFrame(points * [1e4, 1e-3] + 7, columns=["x", "y"]).assign(side=labels)
    plan = Training(
        "side", model=model, method=SNGP(features=256), rounds=30, epochs=1, test_share=0
    )
    result = run_plan(federation, plan, rows.sort_values("x"))
    inside, outside = result.predict(rows), result.predict(rows.assign(y=rows["y"] - 4e-3))
    assert (inside.label == labels).mean() > 0.95
    assert roc_auc_score([0] * 600 + [1] * 600, [*inside.variance, *outside.variance]) > 0.98
    assert "Uncertainty" in result.plots()


@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize("target", ["ill", "cost"])
def test_each_method_reports_uncertainty_that_survives_save_and_load(
    federation, method, target, tmp_path
):
    result = run_plan(
        federation, Training(target, FEATURES, method=method, rounds=4, epochs=2), make_patients()
    )
    test_rows = make_patients(300, seed=1)
    prediction = result.predict(test_rows)
    assert result.metrics["auroc" if target == "ill" else "r2"] > 0.8
    assert (
        (prediction.aleatoric > 0).all()
        and prediction.epistemic.min() >= 0
        and prediction.epistemic.mean() > 0
    )
    np.testing.assert_allclose(prediction.total, prediction.aleatoric + prediction.epistemic)
    if target == "ill":
        np.testing.assert_allclose(
            prediction.total, stats.entropy(prediction.probabilities, axis=1)
        )
    else:
        assert (
            0.88
            < ((prediction.low < test_rows["cost"]) & (test_rows["cost"] < prediction.high)).mean()
            <= 1
        )
    loaded = researcher.load(result.save(tmp_path))
    pd.testing.assert_frame_equal(loaded.predict(test_rows).table, prediction.table)
    pd.testing.assert_frame_equal(
        loaded.predict(test_rows[7:9]).table, prediction.table[7:9], rtol=1e-3
    )


@pytest.mark.parametrize("method", METHODS[:3], ids=str)
def test_each_method_learns_from_images(federation, method):
    result = run_plan(
        federation, Training("digit", method=method, rounds=5, epochs=1.5), load_digit_arrays()
    )
    assert result.metrics["accuracy"] > 0.85
    assert result.referral["accuracy"].iloc[len(result.referral) // 2] > result.metrics["accuracy"]


def test_regression_uncertainty_metrics_match_pooled_rows(federation):
    model = run_plan(
        federation, Training("cost", FEATURES, method=MCDropout(), rounds=3), make_patients()
    ).model
    rows = make_patients(seed=1)
    result, prediction = run_plan(federation, Evaluation(model), rows), model.predict(rows)
    errors = (rows["cost"] - prediction.mean).to_numpy()
    assert result.metrics["nll"] == pytest.approx(
        -stats.norm.logpdf(errors, 0, prediction.total**0.5).mean()
    )
    assert result.metrics["coverage"] == (np.abs(errors) < prediction.high - prediction.mean).mean()
    sorted_errors = errors[np.argsort(prediction.total)]
    for _, row in result.referral.iterrows():
        assert row["rmse"] == pytest.approx(
            np.sqrt((sorted_errors[: int(row["rows"])] ** 2).mean()), rel=1e-4
        )


def test_perturbed_and_out_of_distribution_images_are_detected(federation, tmp_path):
    result = run_plan(
        federation,
        Training("digit", method=MCDropout(samples=4), rounds=5, epochs=2),
        load_digit_arrays(),
    )
    rows = {name: array[:100] for name, array in load_digit_arrays().items()}
    perturbed = researcher.perturb(result.model, rows, 0.1)["image"]
    assert np.abs(perturbed - rows["image"]).max() == pytest.approx(0.1, rel=1e-4)
    assert perturbed.min() >= -1e-6 and perturbed.max() <= 1 + 1e-6
    noise = np.random.default_rng(0).random((100, 8, 8))
    robustness = researcher.check_robustness(result.model, rows, epsilons=[0.1, 0.4], foreign=noise)
    assert robustness.table["accuracy"].iloc[:3].is_monotonic_decreasing
    assert robustness.table.loc[0.4, "accuracy"] < 0.1
    scores = [*result.predict(rows).total, *result.predict(noise).total]
    assert (
        robustness.table.loc["foreign", "total_auroc"]
        == roc_auc_score([0] * 100 + [1] * 100, scores)
        > 0.9
    )
    assert "Perturbed inputs" in result.report(tmp_path / "report.html", robustness).read_text()


def test_perturb_changes_only_numeric_columns_in_standard_deviations(federation):
    rows = make_patients().assign(pressure=lambda rows: rows["pressure"].mask(rows["dose"] > 3))
    model = run_plan(
        federation, Training("ill", FEATURES, method=MFVI(samples=2), rounds=2, test_share=0), rows
    ).model
    perturbed = researcher.perturb(model, rows, 0.5)
    assert (perturbed["age"] - rows["age"]).abs().max() == pytest.approx(
        0.5 * rows["age"].std(ddof=0)
    )
    assert perturbed["ward"].equals(rows["ward"]) and perturbed["pressure"].isna().equals(
        rows["pressure"].isna()
    )
    assert (model.predict(perturbed).label == rows["ill"]).mean() < 0.6
    incomplete_rows = rows[:60].assign(ill=lambda rows: rows["ill"].mask(rows.index < 7))
    for data in (incomplete_rows, dict(incomplete_rows.items())):
        robustness = researcher.check_robustness(model, data, epsilons=[0.5], steps=1)
        is_correct = model.predict(rows[7:60]).label == rows["ill"][7:60]
        assert (robustness.excluded_row_count, robustness.table.loc[0, "accuracy"]) == (
            7,
            is_correct.mean(),
        )


def test_custom_job_can_use_datasite_layers(federation):
    def job(data):
        network = layers.make_variational(nn.Linear(2, 1), prior=1, start=1)
        nn.init.ones_(network.mean.weight), nn.init.zeros_(network.mean.bias)
        return Contribution(sum=layers.kl_divergence(network))

    assert federation.approved(job, partition_rows(make_patients())).round().sum == 3
