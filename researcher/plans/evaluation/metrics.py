"""Pooled metrics from the sites' metric sums. An undefined metric is NaN."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit, logit

from datasite_crypto import Array

_Z_95 = 1.959963984540054  # for 95% intervals
Interval = tuple[float, float]


def safe_divide(numerator: Any, denominator: Any) -> float:
    return float(numerator / denominator) if denominator > 0 else np.nan


def compute_basic_metrics(sums: Mapping[str, Any], scaling: Array) -> dict[str, float]:
    """Return the per-round metrics. `loss` is cross-entropy, or the MSE of the scaled target."""
    rows = sums["rows"]
    metrics = {"loss": safe_divide(sums["loss"], rows)}
    if "confusion" in sums:
        return metrics | compute_confusion_metrics(sums["confusion"])
    total, squares = sums["target"]
    centred_squares, target_std = squares - safe_divide(total**2, rows), 1 / scaling[1, -1]
    metrics["rmse"] = float(target_std * np.sqrt(metrics["loss"]))
    metrics["mae"] = safe_divide(target_std * sums["errors"], rows)
    varies = centred_squares > 1e-12 * squares
    return metrics | {"r2": 1 - safe_divide(sums["loss"], centred_squares * varies)}


def compute_confusion_metrics(confusion: Array) -> dict[str, float]:
    counts = confusion.astype(np.float64)
    rows, correct, true, predicted = counts.sum(), counts.trace(), counts.sum(1), counts.sum(0)
    variance_product = (rows**2 - true @ true) * (rows**2 - predicted @ predicted)
    mcc = safe_divide(correct * rows - true @ predicted, np.sqrt(variance_product))
    return {"accuracy": safe_divide(correct, rows), "mcc": mcc}


def compute_wilson_interval(proportion: float, rows: float) -> Interval:
    centre = proportion * rows + _Z_95**2 / 2
    margin = _Z_95 * np.sqrt(proportion * (1 - proportion) * rows + _Z_95**2 / 4)
    denominator = rows + _Z_95**2
    return float((centre - margin) / denominator), float((centre + margin) / denominator)


@dataclass(frozen=True)
class Ranking:
    """One class against the rest: negative and positive counts, in bins of decreasing score."""

    negatives: Array
    positives: Array

    @property
    def is_defined(self) -> bool:
        return bool(self.negatives.any() and self.positives.any())

    def compute_auroc(self) -> tuple[float, float]:
        """Return the area and its variance, by DeLong's method. Rows in one bin count as tied."""
        n, p = self.negatives, self.positives
        positive_placements = 1 - (n.cumsum() - n / 2) / n.sum()
        negative_placements = (p.cumsum() - p / 2) / p.sum()
        area = float(positive_placements @ p / p.sum())
        parts = (
            safe_divide(c @ (v - area) ** 2, c.sum() * (c.sum() - 1))
            for c, v in ((p, positive_placements), (n, negative_placements))
        )
        return area, sum(parts)

    def compute_auprc(self) -> tuple[float, float]:
        """Return the average precision and its binomial variance (Boyd et al., 2013)."""
        area = float(self.compute_curve()["precision"][1:] @ self.positives / self.positives.sum())
        return area, area * (1 - area) / self.positives.sum()

    def compute_curve(self) -> dict[str, Array]:
        false, true = (np.append(0, counts.cumsum()) for counts in (self.negatives, self.positives))
        precision = np.append(1, true[1:] / (true + false)[1:])
        return {"fpr": false / false[-1], "tpr": true / true[-1], "precision": precision}


def average_areas(areas: list[tuple[float, float]], rows: int) -> tuple[float, Interval]:
    """Return the mean area over the classes, with an interval on the logit scale."""
    if not areas:
        return np.nan, (np.nan, np.nan)
    values, variances = np.array(areas).T
    # The classes share rows, so their standard errors are treated as perfectly correlated.
    area, error = float(values.mean()), np.sqrt(np.maximum(variances, 0)).mean()
    if not 1e-12 < area < 1 - 1e-12:  # a perfect ranking has zero estimated variance
        return area, compute_wilson_interval(round(area), rows)
    low, high = expit(logit(area) + np.array([-_Z_95, _Z_95]) * error / (area * (1 - area)))
    return area, (float(low), float(high))
