"""The differential privacy guarantee: accounting, noise scale, sensitivity and failure modes."""

import copy
import importlib
import logging
import sys

import msgspec
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

from datasite.features.encoding import FeatureEncoder
from datasite.models import networks
from datasite.plans.private_describe.site import calibrate_describe
from datasite.plans.private_training.site import (
    calibrate_scoring,
    calibrate_training,
    split_private,
)
from datasite.plans.registry import create_site
from datasite.privacy import gradients, noise
from datasite.privacy.people import PersonIndex
from datasite.worker.job import infer_output_layout
from researcher import CNN, MLP, Describe, Ensemble, Privacy, Training
from support.in_process import build_test_spec, capture_noise_inputs, get_example_arguments
from support.patients import make_patients

ROWS = make_patients(240).drop(columns="visits").assign(who=np.arange(240) // 3)
ROWS.loc[::7, "dose"] = np.nan
FEATURES = ["age", "dose", "pressure", "ward"]
PRIVACY = Privacy(3)


def build_training_site(rows=ROWS, person="", target="ill", **options):
    options = {"privacy": PRIVACY, "features": FEATURES} | options
    spec = build_test_spec(Training(target, **options), ROWS, person)
    return spec, create_site(spec, rows, None)


def compute_reference_epsilon(multiplier, rate, draws, delta):
    """Integrate the Rényi divergence of the sampled Gaussian numerically, without Opacus.

    The divergence is that of (1 - rate) N(0, s^2) + rate N(1, s^2) from N(0, s^2) (Mironov et al.,
    arXiv:1908.10530). The conversion to epsilon is that of Balle et al., arXiv:1905.09982.
    """
    epsilons = []
    for order in np.geomspace(1.2, 512, 200):
        x, spacing = np.linspace(-12 * multiplier, order + 12 * multiplier, 4001, retstep=True)
        log_ratio = special.logsumexp(
            [0 * x, (2 * x - 1) / (2 * multiplier**2)], axis=0, b=[[1 - rate], [rate]]
        )
        log_integrand = stats.norm.logpdf(x, scale=multiplier) + order * log_ratio
        divergence = special.logsumexp(log_integrand, b=spacing) / (order - 1)
        conversion = np.log1p(-1 / order) - np.log(delta * order) / (order - 1)
        epsilons.append(draws * divergence + conversion)
    return min(epsilons)


@pytest.mark.parametrize(
    ("privacy", "options", "rate", "draws"),
    [  # the draws are those of scaling, training and 3 retries
        (Privacy(3), {"rounds": 40}, 1, 5 + 40 + 3),
        (Privacy(0.2, 1e-8), {"rounds": 8, "epochs": 2}, 1, 2 * (1 + 8 + 3)),
        (Privacy(8, 1e-5), {"rounds": 80, "batch_size": 4, "epochs": 0.1}, 0.02, 5 * (10 + 80 + 3)),
    ],
)
def test_the_reported_epsilon_agrees_with_an_independent_accountant(privacy, options, rate, draws):
    spec = build_test_spec(Training("ill", privacy=privacy, **options), ROWS)
    describe_spec = build_test_spec(Describe(privacy=privacy), ROWS)
    assert spec.sample_rate == rate
    for mechanism, expected_rate, expected_draws in (
        (calibrate_training(spec), rate, draws),
        (calibrate_scoring(spec), 1, spec.rounds_per_step["noisy_score"] + 3),
        (calibrate_describe(describe_spec), 1, describe_spec.rounds_per_step["noisy_figures"] + 3),
    ):
        epsilon = compute_reference_epsilon(
            mechanism.multiplier, expected_rate, expected_draws, privacy.delta
        )
        assert epsilon == pytest.approx(privacy.epsilon, rel=0.02)


def flatten_parameters(params):
    return torch.cat([tensor.flatten() for tensor in params.values()]).double().numpy()


@pytest.mark.parametrize("draws", [1, 4])
def test_noise_in_trained_model_matches_calibration(draws):
    options = {"model": MLP((128, 64), 0), "epochs": draws, "privacy": Privacy(3, clip=0.5)}
    spec, site = build_training_site(ROWS[:0], **options)  # with no rows, the update is pure noise
    arguments = get_example_arguments(spec)["noisy_train"] | {"pace": np.array([1.0, 1.0, 0.0])}
    update = flatten_parameters(site.noisy_train(**arguments).mean) - flatten_parameters(
        arguments["params"]
    )
    expected_std = calibrate_training(spec).multiplier * 0.5 * draws**0.5
    assert update.std() == pytest.approx(expected_std, rel=0.05)
    assert stats.kstest(update / expected_std, "norm").pvalue > 1e-9


def test_every_released_sum_has_its_stated_noise_variance():
    spec, site = build_training_site()
    describe_site = create_site(
        build_test_spec(Describe(privacy=PRIVACY, correlations=True), ROWS), ROWS, None
    )
    scoring = get_example_arguments(spec)["noisy_score"]
    for step in (
        site.noisy_moments,
        lambda: site.noisy_score(**scoring),
        describe_site.noisy_figures,
    ):
        rounds = [step() for _ in range(400)]
        assert {(contribution.weight, *contribution.sum) for contribution in rounds} == {
            (1, "totals", "variances")
        }
        for name, variance in rounds[0].sum["variances"].items():
            measured = np.std([contribution.sum["totals"][name] for contribution in rounds], axis=0)
            np.testing.assert_allclose(measured, variance**0.5, rtol=0.25)


def test_no_seed_fixes_the_noise_or_the_sample():
    def train_with_fixed_seeds():
        torch.manual_seed(0)
        np.random.seed(0)
        spec, site = build_training_site()
        return flatten_parameters(
            site.noisy_train(
                **get_example_arguments(spec)["noisy_train"] | {"pace": [1, 1, 0]}
            ).mean
        )

    assert (train_with_fixed_seeds() != train_with_fixed_seeds()).all()
    first, second = (noise.sample_people(100_000, 0.1) for _ in range(2))
    assert first.mean() == pytest.approx(0.1, abs=0.007)
    assert (first & second).mean() == pytest.approx(0.01, abs=0.003)


def test_noised_numbers_lie_on_a_grid_that_hides_their_low_bits():
    assert not (noise.add_noise(np.full(1000, 1 / 3), 1.5) * 2**16 % 1).any()


def make_outlier_person(count, value, **changes):
    person = {"age": value, "dose": value, "pressure": -value, "cost": value, "who": 1000}
    return pd.concat([ROWS[:1]] * count).assign(**person | changes)


def measure_sensitivity(spec, step, arguments, added):
    """Return the L2 change in a round's totals from `added`, in noise standard deviations."""
    totals = []
    for rows in (ROWS, pd.concat([ROWS[:100], added, ROWS[100:]], ignore_index=True)):
        with capture_noise_inputs() as noise_inputs, np.errstate(all="ignore"):
            getattr(create_site(spec, rows, None), step)(**copy.deepcopy(arguments))
        totals.append(np.concatenate(noise_inputs))
    return np.linalg.norm(totals[1] - totals[0])


@pytest.mark.parametrize("value", [1e4, 1e30, 1e300, np.inf, np.nan])
@pytest.mark.parametrize(("person", "count"), [("", 1), ("who", 50)])
@pytest.mark.parametrize("target", ["ill", "ward", "cost"])
def test_training_and_scoring_sensitivity_is_within_calibrated_bound(value, person, count, target):
    options = {"features": FEATURES[:3], "model": MLP((8,), 0)}
    added = make_outlier_person(count, value)
    spec, _ = build_training_site(ROWS, person, target, test_share=0.5, **options)
    specs = [msgspec.structs.replace(spec, seed=seed) for seed in range(20)]
    spec_by_split = {
        split_private(t, added, FeatureEncoder(added, t.variables))[0]: t for t in specs
    }
    for spec in spec_by_split[False], spec_by_split[True]:
        arguments = get_example_arguments(spec)
        for step in ("noisy_train", "noisy_score"):
            arguments[step]["scaling"][1] = 1
        arguments["noisy_score"]["thresholds"] = arguments["noisy_score"]["thresholds"][:, ::-1]
        distances = {
            step: measure_sensitivity(spec, step, arguments[step], added) for step in arguments
        }
        score_ratio = distances.pop("noisy_score") * calibrate_scoring(spec).multiplier
        training_ratio = max(distances.values()) * calibrate_training(spec).multiplier
        assert (
            min(score_ratio, training_ratio) < 1e-4 and max(score_ratio, training_ratio) <= 1 + 1e-4
        )
        # A person with a missing target is excluded.
        assert max(score_ratio, training_ratio) > 0.3 or (np.isnan(value) and target == "cost")


@pytest.mark.parametrize("value", [1e300, -np.inf, np.nan])
def test_describe_sensitivity_is_within_calibrated_bound(value):
    plan = Describe([*FEATURES, "cost"], by="ill", privacy=PRIVACY, correlations=True)
    spec = build_test_spec(plan, ROWS, "who")
    distance = measure_sensitivity(spec, "noisy_figures", {}, make_outlier_person(50, value))
    assert 0.2 < distance * calibrate_describe(spec).multiplier <= 1 + 1e-9


@pytest.mark.parametrize("images", [False, True])
@pytest.mark.parametrize("rows_per_person", [1, 7])
def test_the_clipped_sum_is_that_of_each_persons_own_gradient(images, rows_per_person, monkeypatch):
    monkeypatch.setattr(gradients, "_VALUES_PER_CHUNK", 3000)  # people then span several chunks
    rng = np.random.default_rng(0)
    shape = (3, 6, 5) if images else (40,)
    rows = {"x": rng.normal(size=(60, *shape)), "y": np.arange(60) % 3}
    rows["who"] = rng.permutation(60) // rows_per_person
    model = {"model": CNN((4, 4), ())} if images else {"model": "linear", "method": Ensemble()}
    spec = build_test_spec(Training("y", ["x"], privacy=PRIVACY, **model), rows)
    torch.manual_seed(0)
    network = networks.build_network(spec.model_spec, None)
    people = PersonIndex(rows, "who", np.arange(60))
    x = torch.tensor(rows["x"][people.row_indices]).float()
    y = torch.tensor(rows["y"][people.row_indices])
    is_sampled, person_gradients = np.arange(people.person_count) % 3 > 0, []
    for mask in (people.person_indices == person for person in np.flatnonzero(is_sampled)):
        loss = sum(
            networks.compute_loss(m(x[mask]), y[mask], 3) for m in networks.get_members(network)
        )
        person_gradients.append(
            flatten_parameters(dict(enumerate(torch.autograd.grad(loss, [*network.parameters()]))))
        )
    norms = np.linalg.norm(person_gradients, axis=1)
    clip = np.median(norms)
    actual = gradients.GradientClipper(network, 3, clip).sum_clipped_gradients(
        x, y, people, is_sampled
    )
    np.testing.assert_allclose(actual, np.minimum(1, clip / norms) @ person_gradients, atol=2e-3)


@pytest.mark.parametrize("bad_value", [np.nan, np.inf, 1e38])
def test_no_argument_makes_a_round_fail_for_some_rows_only(bad_value):
    spec, site = build_training_site(model=MLP((8,), 0.5))
    arguments = get_example_arguments(spec)
    with np.errstate(all="ignore"):
        for step in ("noisy_train", "noisy_score"):
            arguments[step]["scaling"][1, 0] = bad_value
        assert np.isfinite(
            flatten_parameters(site.noisy_train(**arguments["noisy_train"]).mean)
        ).all()
        arguments["noisy_score"]["thresholds"][0, ::2] = bad_value
        totals = site.noisy_score(**arguments["noisy_score"]).sum["totals"]
    assert all(np.isfinite(total).all() for total in totals.values())
    for rows in (ROWS, ROWS[:0]):  # a shape that NumPy might broadcast against the rows
        with pytest.raises(ValueError, match="reshape"):
            create_site(spec, rows, None).noisy_train(
                **arguments["noisy_train"] | {"scaling": np.ones((2, 1, 1))}
            )


@pytest.mark.parametrize("person", ["", "who"])
@pytest.mark.parametrize("target", ["ill", "cost"])
def test_site_without_usable_rows_has_the_same_output_layout(person, target):
    spec, _ = build_training_site(ROWS, person, target, batch_size=1)
    sites = [create_site(spec, rows, None) for rows in (ROWS, ROWS.assign(**{target: np.nan}))]
    for step, arguments in get_example_arguments(spec).items():
        full, empty = (infer_output_layout(getattr(site, step)(**arguments)) for site in sites)
        assert full == empty


def test_removing_a_row_does_not_change_the_split_of_others():
    rows = ROWS[["ward", "ill"]]  # few distinct rows, so most are duplicates
    spec = build_test_spec(Training("ill", privacy=PRIVACY), rows)

    def count_by_split(subset):
        is_test = split_private(spec, subset, FeatureEncoder(subset, spec.variables))
        return subset.assign(is_test=is_test).value_counts()

    all_counts = count_by_split(rows)
    assert len(all_counts) == 12  # each distinct row is in both splits
    for removed_index in range(0, 240, 24):
        assert (
            all_counts.sub(count_by_split(rows.drop(index=removed_index)), fill_value=0).abs().sum()
            == 1
        )


def test_more_retries_mean_more_noise():
    spec, _ = build_training_site()
    retry_spec = msgspec.structs.replace(spec, retries=48 + 3)
    ratio = calibrate_training(retry_spec).multiplier / calibrate_training(spec).multiplier
    assert ratio == pytest.approx(2**0.5, rel=0.01)


def test_importing_opacus_does_not_configure_logging(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    for name in [name for name in sys.modules if "opacus" in name]:
        monkeypatch.delitem(sys.modules, name)
    importlib.import_module("datasite.privacy.opacus_imports")
    assert not logging.root.handlers
