"""A site's one step of `Describe` with privacy."""

import math

import numpy as np

from datasite.core.contribution import Contribution
from datasite.data.frames import Data
from datasite.features.encoding import FeatureEncoder, iter_blocks
from datasite.features.moments import sum_products
from datasite.plans.private_describe.spec import PrivateDescribeSpec
from datasite.privacy import accounting, moments, noise
from datasite.privacy.noise import Query
from datasite.privacy.people import PersonIndex
from datasite_crypto import Array


def calibrate_describe(spec: PrivateDescribeSpec) -> accounting.Mechanism:
    rounds = sum(spec.rounds_per_step.values()) + spec.retries
    return accounting.calibrate(spec.privacy, 1.0, rounds)


class PrivateDescribeSite:
    def __init__(self, spec: PrivateDescribeSpec, data: Data) -> None:
        self._spec, self._encoder = spec, FeatureEncoder(data, spec.variables)
        self._bounds = dict(zip(spec.variables, spec.bounds, strict=True))
        self._multiplier = calibrate_describe(spec).multiplier
        people = PersonIndex(data, spec.person, np.arange(self._encoder.row_count))
        self._weights = np.empty(self._encoder.row_count)
        self._weights[people.row_indices] = people.weights
        self._queries = self._build_queries()

    def noisy_figures(self) -> Contribution:
        return noise.release_queries(self._queries, self._multiplier)

    def _build_queries(self) -> dict[str, Query]:
        spec, encoder, numeric_count = self._spec, self._encoder, len(self._spec.numeric_columns)
        groups = [(indices, self._weights[indices]) for indices in encoder.group_rows(spec.by)]
        bounds = spec.bounds[: len(spec.columns)]
        sums = [moments.sum_bounded_moments(encoder, spec.columns, bounds, *g) for g in groups]
        person_counts = np.array([weights.sum() for _, weights in groups])
        queries = moments.build_queries(spec.columns, person_counts, np.array(sums))
        if numeric_count and spec.quantiles:
            counts = np.array([self._compute_histograms(*group) for group in groups])
            queries["histograms"] = Query(counts, math.sqrt(numeric_count))
        if numeric_count and spec.correlations:
            queries["products"] = Query(self._sum_products(), 2 * numeric_count)
        return queries

    def _normalize_columns(self, row_indices: Array) -> list[Array]:
        return [
            moments.clip_to_unit_range(self._encoder[column][row_indices], *self._bounds[column])
            for column in self._spec.numeric_columns
        ]

    def _compute_histograms(self, row_indices: Array, weights: Array) -> list[Array]:
        return [
            np.bincount(self._find_bins(x[x == x]), weights[x == x], self._spec.bins)
            for x in self._normalize_columns(row_indices)
        ]

    def _find_bins(self, values: Array) -> Array:
        return np.asarray(np.minimum((values + 1) / 2 * self._spec.bins, self._spec.bins - 1), int)

    def _sum_products(self) -> Array:
        columns = self._spec.numeric_columns
        sums = np.zeros((4, len(columns), len(columns)))
        for block in iter_blocks(columns, np.arange(self._encoder.row_count)):
            sums += sum_products(np.array(self._normalize_columns(block)).T, self._weights[block])
        return sums
