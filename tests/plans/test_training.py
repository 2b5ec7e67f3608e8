"""`Training` and `Evaluation` against scikit-learn on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn import metrics
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn

import researcher
from datasite.features import splits
from datasite.features.encoding import FeatureEncoder
from datasite.features.variables import Variable
from researcher import Evaluation, StudyError, Training
from support.patients import make_patients, partition_rows, run_plan

FEATURES = ["age", "dose", "pressure", "ward"]
SHORT_RUN = {"rounds": 6, "epochs": 2}


@pytest.fixture(scope="module")
def trained(federation):
    return run_plan(federation, Training("ill", FEATURES, rounds=20), make_patients())


def test_default_training_matches_pooled_logistic_regression(trained):
    rows, test_rows = make_patients(), make_patients(2000, seed=1)
    design = [pd.get_dummies(part[FEATURES]) for part in (rows, test_rows)]
    pooled = LogisticRegression(max_iter=1000).fit(design[0], rows["ill"]).predict_proba(design[1])
    federated = trained.predict(test_rows).probabilities
    assert (
        metrics.log_loss(test_rows["ill"], federated)
        < metrics.log_loss(test_rows["ill"], pooled) + 0.02
    )
    assert list(trained.history.index) == list(range(1, 21))
    assert trained.history["accuracy"].iloc[-1] == trained.metrics["accuracy"]
    assert trained.rows["held out"] == pytest.approx(225, abs=3)


def test_pooled_metrics_match_scikit_learn_when_site_has_one_class(federation, trained):
    rows = make_patients(3000, seed=2).sort_values("ill")
    result, prediction = (
        run_plan(federation, Evaluation(trained.model), rows),
        trained.predict(rows),
    )
    targets, probability = rows["ill"], prediction.probabilities[:, 1]
    expected = {
        "accuracy": metrics.accuracy_score(targets, prediction.label),
        "mcc": metrics.matthews_corrcoef(targets, prediction.label),
        "nll": metrics.log_loss(targets, probability),
        "brier": metrics.brier_score_loss(targets, probability),
        "auroc": metrics.roc_auc_score(targets, probability),
        "auprc": metrics.average_precision_score(targets, probability),
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, abs=2e-4)
    assert (
        result.confusion.to_numpy() == metrics.confusion_matrix(targets, prediction.label)
    ).all()
    resampled = np.random.default_rng(0).integers(0, len(rows), (300, len(rows)))
    ill, ranks = targets.to_numpy()[resampled], stats.rankdata(probability[resampled], axis=1)
    cases = ill.sum(axis=1)
    areas = ((ranks * ill).sum(axis=1) / cases - (cases + 1) / 2) / (len(rows) - cases)
    assert result.intervals["auroc"] == pytest.approx(np.quantile(areas, [0.025, 0.975]), abs=0.004)


def test_auroc_is_accurate_for_nearly_equal_probabilities(federation, trained):
    params = trained.model.params
    last = list(params)[-2]
    low_confidence_model = researcher.Model(
        trained.model.model_spec, trained.model.scaling, params | {last: params[last] / 2000}, 0
    )
    rows = make_patients(seed=3)
    expected = metrics.roc_auc_score(
        rows["ill"], low_confidence_model.predict(rows).probabilities[:, 1]
    )
    assert run_plan(federation, Evaluation(low_confidence_model), rows).metrics[
        "auroc"
    ] == pytest.approx(expected, abs=1e-3)


def test_metrics_undefined_for_single_class_are_nan(federation, trained):
    result = run_plan(federation, Evaluation(trained.model), make_patients().query("ill == 1"))
    assert np.isnan([result.metrics[name] for name in ("auroc", "auprc", "mcc")]).all()
    assert "undefined" in repr(result)
    assert "Discrimination" in result.plots()


def test_evaluation_rejects_empty_target(federation, trained):
    with pytest.raises(StudyError, match="'ill' is empty at every site"):
        federation.submit(
            Evaluation(trained.model), partition_rows(make_patients().assign(ill=np.nan))
        )


def test_numeric_level_matches_in_any_precision_but_not_nearby_values():
    code = Variable("code", "category", (0.1, 20240101.0, 20240104.0))
    values = [0.1, float(np.float32(0.1)), 20240104, 20240102, 1e300, np.nan]
    assert FeatureEncoder({"code": values}, [code])[code].tolist() == [0, 0, 2, 3, 3, -1]


def test_target_levels_option_is_case_insensitive_and_implies_classification(federation):
    rows = make_patients().assign(age=lambda rows: rows["age"] % 30)
    plan = Training("age", ["dose"], levels={"AGE": range(30)})
    assert len(federation.submit(plan, partition_rows(rows)).request.plan.model_spec.classes) == 30


def test_encoding_is_unchanged_when_site_lacks_class_level_or_column(federation):
    rows = make_patients().assign(risk=lambda rows: pd.qcut(rows["cost"], 3, ["low", "mid", "top"]))
    tables = partition_rows(rows.astype({"risk": str}))
    tables["b"] = tables["b"].query("risk != 'top' and ward != 'west'")
    tables["c"] = tables["c"].assign(dose=np.nan)
    result = run_plan(federation, Training("risk", FEATURES, test_share=0, **SHORT_RUN), tables)
    pooled = pd.concat(tables)
    x = result.model.encode(pooled).numpy()
    np.testing.assert_allclose(x.mean(axis=0), 0, atol=1e-5)  # imputed with the pooled means
    dose = (pooled["dose"] - pooled["dose"].mean()) / pooled["dose"].std(ddof=0)
    np.testing.assert_allclose(x[:, 1], dose.fillna(0), atol=1e-5)
    assert result.model.classes == ["low", "mid", "top"]
    assert (result.predict(rows).label == rows["risk"]).mean() > 0.8
    scored, prediction = (
        run_plan(federation, Evaluation(result.model), tables),
        result.predict(pooled),
    )
    expected = metrics.roc_auc_score(pooled["risk"], prediction.probabilities, multi_class="ovr")
    assert scored.metrics["auroc"] == pytest.approx(expected, abs=1e-3)


def test_regression_predicts_in_original_target_unit(federation):
    rows = make_patients()
    rows.loc[:9, "cost"] = np.nan
    result = run_plan(federation, Training("cost", FEATURES, **SHORT_RUN), rows)
    assert result.metrics["r2"] > 0.93
    assert result.rows["left out, with no target"] == 10
    test_rows = make_patients(seed=1)
    scored = run_plan(federation, Evaluation(result.model), test_rows).metrics
    mean = result.predict(test_rows).mean
    assert scored["rmse"] == pytest.approx(metrics.root_mean_squared_error(test_rows["cost"], mean))
    assert scored["r2"] == pytest.approx(metrics.r2_score(test_rows["cost"], mean))


def test_default_model_for_images_is_cnn(federation):
    digits = load_digits()
    rows = {"image": digits.images.astype(np.uint8), "digit": digits.target}
    result = run_plan(federation, Training("digit", rounds=10, epochs=1), rows)
    assert isinstance(result.model.model_spec.model, researcher.CNN)
    assert result.metrics["accuracy"] > 0.93
    assert (result.predict(digits.images[:50]).label == digits.target[:50]).mean() > 0.9


def test_seed_determines_model(federation):
    first, repeated, other = (
        run_plan(
            federation, Training("ill", FEATURES, seed=seed, rounds=2, epochs=2), make_patients()
        ).model.params
        for seed in (5, 5, 6)
    )
    torch.testing.assert_close(first, repeated, rtol=0, atol=0)
    assert not torch.equal(first["0.weight"], other["0.weight"])


class BatchNormNetwork(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.norm = nn.Linear(inputs, 8), nn.BatchNorm1d(8, momentum=1.0)
        self.last = nn.Linear(8, outputs)

    def forward(self, x):
        return self.last(self.norm(self.first(x) / 100).relu())


def test_all_sites_start_from_same_weights(federation):
    """At a negligible learning rate, the result is the mean of the sites' initial weights."""
    plan = Training("ill", FEATURES, model=BatchNormNetwork, rounds=1, learning_rate=1e-12, seed=3)
    torch.manual_seed(3)
    start = BatchNormNetwork(7, 1).first.weight
    torch.testing.assert_close(
        run_plan(federation, plan, make_patients()).model.params["first.weight"], start
    )
    start_network = BatchNormNetwork(7, 1)
    trained = run_plan(federation, plan, make_patients(), start=start_network).model.params
    torch.testing.assert_close(trained["first.weight"], start_network.first.weight)


def test_fedadam_optimizes_parameters_and_averages_buffers(federation):
    adam, mean = (
        run_plan(
            federation,
            Training("ill", FEATURES, model=BatchNormNetwork, rounds=1, strategy=s),
            make_patients(),
        )
        for s in (researcher.FedAdam(learning_rate=0.2), researcher.FedAvg())
    )
    for name, value in adam.model.params.items():
        is_buffer = "running" in name or "tracked" in name
        assert torch.equal(value, mean.model.params[name]) == is_buffer or name == "first.bias"
    assert (adam.model.params["norm.running_var"] > 0).all()


@pytest.mark.parametrize(
    ("strategy", "tolerance"),
    [
        (researcher.Scaffold(), 1e-3),
        (researcher.FedAvg(), 0.25),
        (researcher.FedProx(mu=1), 0.25),
        (researcher.FedAvgM(), 0.25),
        (researcher.FedAdam(0.03), 0.25),
    ],
)
def test_each_strategy_approaches_pooled_optimum_and_scaffold_reaches_it(
    federation, strategy, tolerance
):
    rows = make_patients().sort_values("ill")
    plan = Training(
        "ill",
        ["age", "pressure"],
        model="linear",
        strategy=strategy,
        optimizer="sgd",
        learning_rate=1,
        batch_size=1000,
        weight_decay=0,
        test_share=0,
        rounds=30,
        epochs=3,
        schedule="constant",
    )
    model = run_plan(federation, plan, rows).model
    pooled = LogisticRegression(alpha=0, tol=1e-10).fit(model.encode(rows).double(), rows["ill"])
    np.testing.assert_allclose(model.params["0.weight"], pooled.coef_, rtol=tolerance)


def test_no_person_is_in_both_training_and_test_rows(federation):
    """The target is random per person and memorisable, so a leak would give accuracy 1."""
    rng = np.random.default_rng(0)
    people = pd.DataFrame(rng.normal(size=(120, 30))).add_prefix("x")
    people = people.assign(person=[f"p{n}" for n in range(120)], coin=rng.integers(0, 2, 120))
    rows = pd.concat([people] * 8).sample(frac=1, random_state=0)  # spread over several sites
    result = run_plan(federation, Training("coin", rounds=10, epochs=5), rows, "person")
    assert result.history["training_accuracy"].iloc[-1] > 0.95
    assert result.metrics["accuracy"] < 0.75
    assert result.rows["held out"] % 8 == 0
    assert "person" not in result.model.features


def test_train_test_split_is_stratified_by_class():
    classes = np.repeat([0, 1, 2], [8, 400, 41])
    test_mask = splits.split_by_stratum(classes, 0.25, seed=1)
    assert np.bincount(classes[test_mask]).tolist() in ([2, 100, 10], [2, 100, 11])


def test_scaling_uses_only_training_rows(trained):
    parts = [
        t[~splits.split_by_stratum(t["ill"].to_numpy(), 0.25, 0)]
        for t in partition_rows(make_patients()).values()
    ]
    assert trained.model.scaling[0, 1] == pytest.approx(pd.concat(parts)["dose"].mean(), rel=1e-12)


@pytest.mark.parametrize(
    "options", [{"optimizer": "sgd", "learning_rate": 50}, {"learning_rate": 1e3}]
)
def test_diverged_run_raises_with_last_good_model(federation, options):
    study = federation.approved(
        Training("cost", FEATURES, **options), partition_rows(make_patients())
    )
    for _ in range(2):  # the second run uses no round
        with pytest.raises(
            researcher.Diverged, match=r"diverged in round 1.*learning_rate"
        ) as caught:
            study.run(progress=False)
        assert np.isfinite(caught.value.model.predict(make_patients()).mean).all()
    assert study.status()["a"].retries_left >= 2


class FiveOutputs(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.layer = nn.Linear(inputs, 5)

    def forward(self, x):
        return self.layer(x)


class SigmoidOutput(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(1, 1), nn.Sigmoid())


def test_all_problems_are_reported_before_submission(federation):
    rows = make_patients().assign(note=[f"note {n}" for n in range(900)], alive="yes")
    study_count = len(federation.sites.studies())
    problems = {
        Training("ill", ("agee", "note", "dose"), model=FiveOutputs, rounds=0, epochs="two"): [
            "'agee' is at no site. Did you mean 'age'?",
            "'note' has no level that enough people share",
            "returns shape (5, 5) for 5 rows, but 2 classes need (5, 1)",
            "rounds=0 is not allowed",
            "epochs='two' is not allowed",
        ],
        Training("alive", ("age", "alive"), model="cnn"): ["'alive' has one class", "A CNN needs"],
        Training("ill", ("age",), model=SigmoidOutput): ["SigmoidOutput returns probabilities"],
        Training("ill", ("age", "dose"), model=SigmoidOutput): ["SigmoidOutput fails on 5 rows"],
        Training("ill", ("age",), model=SigmoidOutput()): ["Pass its class"],
    }
    dataset, sites = federation.add(partition_rows(rows)), federation.sites.only(*"abc")
    for plan, expected in problems.items():
        with pytest.raises(StudyError) as caught:
            sites.submit(plan, dataset=dataset, purpose="A test")
        assert [message for message in expected if message not in str(caught.value)] == []
    assert len(federation.sites.studies()) == study_count


def test_unpublished_class_raises_unless_listed_in_levels(federation):
    rows = make_patients()
    rows.loc[::300, "ill"] = 2
    with pytest.raises(StudyError, match="Some rows of 'ill' are none of 0 and 1"):
        run_plan(federation, Training("ill", FEATURES, **SHORT_RUN), rows)
    result = run_plan(
        federation, Training("ill", FEATURES, levels={"ill": [0, 1, 2]}, **SHORT_RUN), rows
    )
    assert result.model.classes == [0, 1, 2]
