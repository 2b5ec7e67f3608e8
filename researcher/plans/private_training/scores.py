"""Metrics from noisy sums. Their intervals include both the noise and the sampling error."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.stats import truncnorm

from datasite.privacy.scoring import MAX_LOSS
from datasite_crypto import Array
from researcher.models.model import Model
from researcher.plans.evaluation import metrics
from researcher.plans.evaluation.metrics import Interval, Ranking
from researcher.plans.evaluation.scores import Scores
from researcher.plans.privacy import MIN_SIGNAL_TO_NOISE, NoisySums, project_non_negative

_SIMULATION_COUNT = 200
# A person's maximum contribution to each sum, which bounds the sum's sampling variance.
_SENSITIVITY = {"loss": MAX_LOSS, "spread": MAX_LOSS, "errors": math.sqrt(MAX_LOSS), "people": 0}


@dataclass(frozen=True, eq=False)
class NoisyScores(Scores):
    noisy: NoisySums

    @classmethod
    def from_sums(cls, model: Model, noisy: NoisySums) -> NoisyScores:
        totals = noisy.totals
        sums: dict[str, object] = {"rows": max(0, round(_count_people(totals)))}
        if model.classes:
            sums["confusion"] = totals["confusion"].clip(0).round().astype(int)
        return cls(model, sums, {}, _build_rankings(totals), noisy)

    @property
    def variance(self) -> float:
        """The residual variance of a regression, in scaled target units."""
        return float(min(self._adjusted_totals["loss"] / max(self.sums["rows"], 1), MAX_LOSS))

    @cached_property
    def _adjusted_totals(self) -> dict[str, Array]:
        """The totals, with each error sum at its posterior mean given that it is at least 0."""
        totals, noise = dict(self.noisy.totals), self.noisy.noise_stds
        for name in totals.keys() & {"loss", "brier", "errors", "spread"}:
            low = -totals[name] / noise[name]
            totals[name] = np.asarray(truncnorm.mean(low, np.inf, totals[name], noise[name]))
        return totals

    @cached_property
    def estimates(self) -> tuple[dict[str, float], dict[str, Interval]]:
        rng, totals, noise = np.random.default_rng(0), self.noisy.totals, self.noisy.noise_stds
        variances = {n: noise[n] ** 2 + _SENSITIVITY.get(n, 1) * totals[n].clip(0) for n in totals}
        values = self._compute_metrics(self._adjusted_totals)
        count_name = "confusion" if self.model.classes else "people"
        count_std = noise[count_name] * math.sqrt(totals[count_name].size)
        if _count_people(totals) < MIN_SIGNAL_TO_NOISE * count_std:
            return dict.fromkeys(values, math.nan), {}
        simulated = []
        for _ in range(_SIMULATION_COUNT):
            drawn = {n: np.asarray(rng.normal(t, np.sqrt(variances[n]))) for n, t in totals.items()}
            simulated.append(self._compute_metrics(drawn))
        intervals = {}
        for name, value in values.items():
            samples = [sample[name] for sample in simulated if not math.isnan(sample[name])]
            low, high = np.quantile(samples or [value], [0.025, 0.975])
            intervals[name] = float(np.minimum(low, value)), float(np.maximum(high, value))
        return values, intervals

    def _compute_metrics(self, totals: Mapping[str, Array]) -> dict[str, float]:
        person_count = _count_people(totals)

        def compute_mean(name: str) -> float:
            return metrics.safe_divide(totals[name].clip(0), person_count)

        if not self.model.classes:
            target_std = float(1 / self.model.scaling[1, -1])
            r2 = 1 - metrics.safe_divide(compute_mean("loss"), compute_mean("spread"))
            rmse = target_std * math.sqrt(compute_mean("loss"))
            return {"rmse": rmse, "mae": target_std * compute_mean("errors"), "r2": r2}
        with np.errstate(invalid="ignore"):  # negative counts are kept, so that noise cancels
            values = metrics.compute_confusion_metrics(totals["confusion"])
        values = {n: float(np.clip(v, -1 if n == "mcc" else 0, 1)) for n, v in values.items()}
        rankings = [ranking for ranking in _build_rankings(totals) if ranking.is_defined]
        for name in ("auroc", "auprc"):
            areas = [getattr(ranking, f"compute_{name}")()[0] for ranking in rankings]
            values[name] = metrics.safe_divide(sum(areas), len(areas))
        return values | {"nll": compute_mean("loss"), "brier": compute_mean("brier")}


def _count_people(totals: Mapping[str, Array]) -> float:
    return float(totals["confusion" if "confusion" in totals else "people"].sum())


def _build_rankings(totals: Mapping[str, Array]) -> list[Ranking]:
    curves = totals.get("ranked", ())
    projected = (np.array([project_non_negative(c[::-1]) for c in curve]) for curve in curves)
    return [Ranking(*counts[:, counts.any(axis=0)]) for counts in projected]
