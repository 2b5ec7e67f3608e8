"""Moments of values that are clipped to the spec's bounds, which limits their sensitivity."""

import math
from collections.abc import Sequence

import numpy as np

from datasite.features.encoding import FeatureEncoder, iter_blocks
from datasite.features.variables import Variable
from datasite.privacy.noise import Query
from datasite.privacy.spec import Bounds
from datasite_crypto import Array


def clip_to_unit_range(values: Array, low: float, high: float) -> Array:
    """Clip `values` to [`low`, `high`], and map that range linearly to [-1, 1]."""
    return np.asarray(2 * (values.clip(low, high) - low) / (high - low) - 1)


def count_sums(variable: Variable) -> int:
    """Return the number of sums: one for missing values, then one per level or two per slot."""
    sums_per_slot = 1 if variable.kind == "category" else 2
    return 1 + (variable.slot_count - variable.has_missing_indicator) * sums_per_slot


def sum_bounded_moments(
    encoder: FeatureEncoder,
    variables: Sequence[Variable],
    bounds: Bounds,
    row_indices: Array,
    weights: Array,
) -> Array:
    """Concatenate the variables' weighted sums. A normalised value u adds u and 2u² - 1."""
    sums = []
    for variable, (low, high) in zip(variables, bounds, strict=True):
        total, offset = np.zeros(count_sums(variable)), 0
        for block in iter_blocks([variable], row_indices):
            [(_, values)] = encoder.iter_slots([variable], block)
            values = values[:, : variable.slot_count - variable.has_missing_indicator]
            is_missing = np.asarray(np.isnan(values).any(axis=(1, 2)))
            if variable.kind != "category":
                normalized = clip_to_unit_range(values, low, high)
                values = np.hstack([normalized, 2 * normalized**2 - 1])
            slot_means = np.where(is_missing[:, None], 0, values.mean(axis=2))
            row_values = np.column_stack([is_missing, slot_means])
            total += weights[offset : offset + len(block)] @ row_values
            offset += len(block)
        sums.append(total)
    return np.concatenate(sums)


def build_queries(
    variables: Sequence[Variable], person_counts: Array, sums: Array
) -> dict[str, Query]:
    """Each row adds a missing flag, one level, or numbers in [-1, 1]. That sets the sensitivity."""
    squared_sensitivity = sum(1 if v.kind == "category" else count_sums(v) - 1 for v in variables)
    return {
        "people": Query(person_counts, 1, 0.1),
        "moments": Query(sums, math.sqrt(squared_sensitivity), 0.9),
    }
