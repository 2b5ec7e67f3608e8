"""Queries over the test set from which metrics are computed. Each is bounded for any prediction."""

import math

import numpy as np

from datasite.privacy.noise import Query
from datasite_crypto import Array

MAX_LOSS = 4.0  # in nats, or in variances of the target


def build_class_queries(
    predicted: Array, y: Array, weights: Array, thresholds: Array
) -> dict[str, Query]:
    """`thresholds` has a row for each curve: the second of two classes, or else every class."""
    class_count, y = predicted.shape[1], y.astype(np.int64)
    predicted = np.nan_to_num(predicted).clip(0, 1)
    one_hot = y[:, None] == np.arange(class_count)
    confusion = np.bincount(y * class_count + predicted.argmax(axis=1), weights, class_count**2)
    curve_count, bin_count = len(thresholds), thresholds.shape[1] + 1
    histograms = []
    curves = zip(predicted.T[-curve_count:], one_hot.T[-curve_count:], thresholds, strict=True)
    for scores, positive, edges in curves:
        # With unsorted edges, the result of searchsorted would depend on the previous row.
        bins = bin_count * positive + np.sort(edges).searchsorted(scores)
        histograms.append(np.bincount(bins, weights, 2 * bin_count))
    ranked = np.reshape(histograms, (curve_count, 2, bin_count))
    brier = ((predicted - one_hot)[:, -curve_count:] ** 2).sum(axis=1)
    with np.errstate(divide="ignore"):
        loss = -np.log(predicted[one_hot])
    return {
        "confusion": Query(confusion.reshape(class_count, class_count), 1),
        "ranked": Query(ranked, math.sqrt(curve_count), 3),
        "loss": _build_capped_query(loss, weights, MAX_LOSS),
        "brier": _build_capped_query(brier, weights, min(curve_count, 2)),
    }


def build_regression_queries(predicted: Array, y: Array, weights: Array) -> dict[str, Query]:
    """`predicted` and `y` are standardised by the target's mean and standard deviation."""
    errors = np.abs(predicted - y)
    return {
        "people": Query(weights.sum(), 1, 0.5),
        "loss": _build_capped_query(errors**2, weights, MAX_LOSS, 3),
        "errors": _build_capped_query(errors, weights, math.sqrt(MAX_LOSS)),
        "spread": _build_capped_query(y**2, weights, MAX_LOSS),
    }


def _build_capped_query(
    values: Array, weights: Array, max_value: float, importance: float = 1
) -> Query:
    return Query(weights @ np.fmin(values, max_value), max_value, importance)
