"""The driver of private `Training`: noisy scaling, rounds of DP-SGD, and noisy scoring."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from datasite.models.networks import Parameters
from datasite.plans.private_training.spec import PrivateTrainingSpec
from datasite_crypto import Array
from researcher.plans import privacy
from researcher.plans.privacy import NoisySums
from researcher.plans.private_training.scores import NoisyScores
from researcher.plans.run import PlanRun, StepSpec, Total
from researcher.plans.solvers import moments
from researcher.plans.training import initial_weights
from researcher.plans.training.history import list_participants
from researcher.plans.training.loop import TrainingLoop
from researcher.plans.training.result import TrainingResult

# Gaussian priors, as (mean, standard deviation), for a variable scaled to [-1, 1].
_MEAN_PRIOR, _VARIANCE_PRIOR = (0.0, 0.4), (0.2, 0.15)
_WEIGHT_DECAY = 1.0  # divided by the person count


def build_steps(spec: PrivateTrainingSpec, arguments: Mapping[str, Any]) -> dict[str, StepSpec]:
    network = initial_weights.build_initial_network(spec, arguments)
    scaling = moments.make_neutral_scaling(spec.variables)
    common = {"params": initial_weights.get_transmitted_parameters(network), "scaling": scaling}
    examples: dict[str, dict[str, Any]] = {
        "noisy_moments": {},
        "noisy_train": common | {"pace": np.array([0.0, 1.0, 0.0])},
        "noisy_score": common | {"thresholds": _build_thresholds(spec, scaling)},
    }
    return {name: StepSpec(examples[name], rounds) for name, rounds in spec.rounds_per_step.items()}


def run_plan(spec: PrivateTrainingSpec, run: PlanRun) -> TrainingResult:
    state = run.state
    run.progress.update_bar("Scaling", state.get("round", 0), spec.rounds)
    initial_weights.checkpoint_start(spec, run)
    noisy = privacy.average_rounds(run, "noisy_moments", spec.rounds_per_step["noisy_moments"])
    sampled_count = max(float(noisy.totals["people"]), 2 * noisy.noise_stds["people"])
    scaling = _compute_scaling(spec, noisy, sampled_count)
    person_count = sampled_count / spec.batches_per_round / spec.sample_rate
    model, scores = _PrivateTrainingLoop(spec, run, scaling, person_count).train(), None
    rows = {"training": round(person_count)}
    if spec.test_share:
        run.reset_sites()
        arguments = {"params": model.params, "scaling": scaling}
        arguments["thresholds"] = _build_thresholds(spec, scaling)
        rounds = spec.rounds_per_step["noisy_score"]
        noisy = privacy.average_rounds(run, "noisy_score", rounds, **arguments)
        scores = NoisyScores.from_sums(model, noisy)
        rows["held out"] = scores.sums["rows"]
        if not model.classes:
            model = replace(model, noise=scores.variance)
    run.progress.update_bar("Trained", spec.rounds, spec.rounds)
    sites = list_participants(run.roster, state["took_part"])
    history = pd.DataFrame({"sites": sites}, pd.RangeIndex(1, spec.rounds + 1, name="round"))
    return TrainingResult(run.study_facts, spec, model, scores, rows, history, None)


class _PrivateTrainingLoop(TrainingLoop):
    spec: PrivateTrainingSpec

    def __init__(
        self, spec: PrivateTrainingSpec, run: PlanRun, scaling: Array, person_count: float
    ) -> None:
        super().__init__(spec, run, scaling)
        self._person_count = person_count
        if self.is_new:
            run.state["took_part"] = np.zeros((spec.rounds, len(run.roster)), bool)

    def request_update(self, number: int, params: Parameters) -> Total:
        """Run a round. All sites divide by one batch size, so each person has the same weight."""
        spec, person_count = self.spec, self._person_count
        decay = _WEIGHT_DECAY / person_count if spec.weight_decay is None else spec.weight_decay
        batch_size = person_count * spec.sample_rate / len(self.run.roster)
        learning_rate = spec.learning_rate * spec.get_schedule_factor(number)
        hyperparameters = np.array([learning_rate, batch_size, decay])
        arguments = {"params": params, "scaling": self.scaling, "pace": hyperparameters}
        return self.run.backend.run_round("noisy_train", number, arguments, None)

    def record_round(self, number: int, total: Total, next_params: Parameters) -> None:
        self.run.state["took_part"][number - 1] = np.isin(self.run.roster, total.sites)

    def invoke_callback(self, number: int) -> None:
        if self.run.callback:
            self.run.callback({"round": number})


def _compute_scaling(spec: PrivateTrainingSpec, noisy: NoisySums, person_count: float) -> Array:
    """Return a centre and a factor for each slot. The noisier a sum, the more the priors count."""
    noise, slots = noisy.noise_stds["moments"], []
    parts = privacy.split_by_variable(spec.variables, noisy.totals["moments"])
    for index, (variable, (missing, sums)) in enumerate(zip(spec.variables, parts, strict=True)):
        missing_fraction = float(np.clip(missing / person_count, 0, 1))
        present = max(person_count * (1 - missing_fraction), noise)
        if variable.kind == "category":
            slots += [(fraction, 1.0) for fraction in (sums / present).clip(0, 1)]
        else:
            (first, second), error = sums.reshape(2, -1) / present, noise / present
            mean = _shrink_to_prior(first, error, *_MEAN_PRIOR).clip(-1, 1)
            variance = _shrink_to_prior((second + 1) / 2 - mean**2, error, *_VARIANCE_PRIOR)
            low, high = spec.bounds[index]
            std = np.sqrt(variance.clip(min(error, _VARIANCE_PRIOR[0]), 1)) * (high - low) / 2
            centre = privacy.unscale_from_unit_range(spec.bounds, index, mean)
            slots += zip(centre, 1 / std, strict=True)
        slots += [(missing_fraction, 1.0)] * variable.has_missing_indicator
    return np.ascontiguousarray(np.transpose(slots))


def _shrink_to_prior(measured: Array, error: float, prior_mean: float, prior_std: float) -> Array:
    """Return the posterior mean, given a Gaussian prior and a measurement with std `error`."""
    shift = (measured - prior_mean) * prior_std**2 / (prior_std**2 + error**2)
    return np.asarray(prior_mean + shift)


def _build_thresholds(spec: PrivateTrainingSpec, scaling: Array) -> Array:
    """Return each ROC curve's thresholds, centred on its class's prevalence."""
    class_count = len(spec.model_spec.classes)
    prevalences = scaling[0, -1 - class_count : -1][1 if class_count == 2 else 0 :].clip(0.01, 0.99)
    radius = math.log(spec.bins)
    offsets = 2 * np.sinh(np.linspace(-radius, radius, spec.bins - 1) / 2)
    return np.asarray(expit(logit(prevalences)[:, None] + offsets))
