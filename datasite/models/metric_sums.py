"""Sums over a site's predictions, from which the coordinator computes pooled metrics."""

from typing import Any

import numpy as np
from scipy.special import logit, ndtri

from datasite.models.prediction import PredictiveDistribution
from datasite_crypto import Array

CALIBRATION_BINS = 10
# Nominal levels of the prediction intervals whose coverage is counted.
COVERAGE_LEVELS = np.append(np.arange(1, 10) / 10, [0.95, 0.99])
_UNCERTAINTY_EDGES = np.arange(-24, 10, 0.25)


def sum_basic_metrics(predicted: Array, y: Array) -> dict[str, Any]:
    """Return the few sums that are cheap enough for every round."""
    if predicted.ndim == 1:
        errors = predicted - y
        return {
            "rows": len(y),
            "loss": (errors**2).sum(),
            "errors": np.abs(errors).sum(),
            "target": np.array([y.sum(), (y**2).sum()]),
        }
    class_count, y = predicted.shape[1], y.astype(np.int64)
    confusion = np.bincount(y * class_count + predicted.argmax(axis=1), minlength=class_count**2)
    likelihood = np.maximum(predicted[np.arange(len(y)), y], np.finfo(float).tiny)
    return {
        "rows": len(y),
        "loss": -np.log(likelihood).sum(),
        "confusion": confusion.reshape(class_count, class_count),
    }


def sum_class_metrics(probabilities: Array, y: Array, thresholds: Array) -> dict[str, Any]:
    """Return the sums for the Brier score, calibration, and the curves of each class.

    With two classes there is one curve, and calibration is of the second class's probability.
    With more, it is of the top class's probability.
    """
    class_count = probabilities.shape[1]
    one_hot = y[:, None] == np.arange(class_count)
    if class_count == 2:
        probabilities, one_hot = probabilities[:, 1:], one_hot[:, 1:]
    confidence = probabilities.max(axis=1)
    is_correct = one_hot[np.arange(len(y)), probabilities.argmax(axis=1)]
    scaled_confidence = np.nan_to_num(confidence) * CALIBRATION_BINS
    bins = np.minimum(scaled_confidence, CALIBRATION_BINS - 1).astype(int)
    calibration = [np.bincount(bins, w, CALIBRATION_BINS) for w in (None, confidence, is_correct)]
    cumulative_counts = [
        [np.sort(scores[mask]).searchsorted(edges, "right") for mask in (~positive, positive)]
        for scores, positive, edges in zip(probabilities.T, one_hot.T, thresholds, strict=True)
    ]
    return {
        "brier": ((probabilities - one_hot) ** 2).sum(),
        "calibration": np.array(calibration, np.float64),
        "up_to": np.array(cumulative_counts, np.int64),
    }


def sum_uncertainty_metrics(distribution: PredictiveDistribution, y: Array) -> dict[str, Any]:
    """Return row and error counts binned by uncertainty, and a regression's NLL and coverage."""
    mean = distribution.mean.numpy()
    total = (distribution.aleatoric + distribution.epistemic).numpy()
    sums = {}
    with np.errstate(divide="ignore", invalid="ignore"):
        if mean.ndim > 1:
            errors = mean.argmax(axis=1) != y
            log_uncertainty = logit(np.minimum(total / np.log(mean.shape[1]), 1))
        else:  # the aleatoric part is the same in every row
            errors, log_uncertainty = (mean - y) ** 2, np.log(distribution.epistemic.numpy())
            sums["nll"] = (np.log(2 * np.pi * total) + errors / total).sum() / 2
            squared_quantiles = ndtri(0.5 + COVERAGE_LEVELS / 2) ** 2
            sums["covered"] = np.sort(errors / total).searchsorted(squared_quantiles)
    bins = _UNCERTAINTY_EDGES.searchsorted(log_uncertainty)
    histograms = [np.bincount(bins, w, len(_UNCERTAINTY_EDGES) + 1) for w in (None, errors)]
    return sums | {"by_doubt": np.array(histograms, np.float64)}
