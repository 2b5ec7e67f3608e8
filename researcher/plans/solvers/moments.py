"""Pooled means and variances of encoded slots, accurate to rounding at any offset and scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from datasite.features.variables import Variable, count_slots, iter_slot_slices
from datasite_crypto import Array
from researcher.plans.run import PlanRun, StepSpec


@dataclass(frozen=True)
class PooledMoments:
    """Pooled moments. Each array has shape (group, slot). The mean of no values is NaN."""

    variables: Sequence[Variable]
    counts: Array  # of non-missing values
    totals: Array
    mean: Array
    squares: Array  # sums of squared deviations from the mean
    rows: int
    first_round_sums: dict[str, Any]

    @cached_property
    def slot_slices(self) -> dict[Variable, slice]:
        return dict(iter_slot_slices(self.variables))

    def compute_scaling(self) -> Array:
        """Return a centre and a scale factor for each slot. A constant slot gets factor 0."""
        varies = self.squares[0] > 0
        is_flag = [
            v.kind == "category" or (v.has_missing_indicator and slot == v.slot_count - 1)
            for v in self.variables
            for slot in range(v.slot_count)
        ]
        with np.errstate(all="ignore"):  # flags are not scaled: a rare level would become large
            factor = np.where(is_flag, 1, np.sqrt(self.counts[0] / self.squares[0]))
        return np.array([np.nan_to_num(self.mean[0]), np.where(varies, factor, 0)])


def build_step(variables: Sequence[Variable], group_count: int = 1) -> StepSpec:
    shape = (group_count, count_slots(variables))
    example = {"centre": np.zeros(shape), "scale": np.ones(shape), "squared": np.array(False)}
    return StepSpec(example, 3)


def make_neutral_scaling(variables: Sequence[Variable]) -> Array:
    """Return an example scaling that maps any values to finite results."""
    return np.zeros((2, count_slots(variables)))


def compute_pooled_moments(
    run: PlanRun, variables: Sequence[Variable], group_count: int = 1
) -> PooledMoments:
    """Compute the mean, the mean absolute deviation, and then the squares scaled by it."""
    first = run.run_step("moments", **build_step(variables, group_count).example)
    values, totals = first.sum["values"], first.sum["totals"]
    count = np.maximum(values, 1)
    centre, scale = totals / count, np.ones(totals.shape)
    second = run.run_step("moments", centre=centre, scale=scale, squared=np.array(False)).sum
    mean_deviation = second["spreads"] / count
    scale = np.where(mean_deviation > 0, mean_deviation, 1)
    last = run.run_step("moments", centre=centre, scale=scale, squared=np.array(True)).sum
    squares = last["spreads"] - last["totals"] ** 2 / count
    squares[squares < 1e-9 * count] = 0  # at this scale, a non-zero variance is far larger
    mean = np.where(values > 0, centre + scale * last["totals"] / count, np.nan)
    squares *= scale**2
    return PooledMoments(variables, values, totals, mean, squares, int(first.weight), first.sum)
