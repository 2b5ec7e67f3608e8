"""Pooled quantiles, from summed histograms whose range narrows around each quantile."""

import numpy as np

from datasite_crypto import Array
from researcher.plans.run import PlanRun, StepSpec
from researcher.plans.solvers.moments import PooledMoments

_BIN_COUNT, _PASS_COUNT = 16, 4


def build_step(group_count: int, column_count: int, level_count: int) -> StepSpec:
    edges = np.zeros((group_count, column_count, level_count, 2, _BIN_COUNT - 1))
    return StepSpec({"edges": edges}, _PASS_COUNT)


def find_quantiles(
    run: PlanRun, pooled: PooledMoments, levels: Array, mask: Array
) -> tuple[Array, Array]:
    """Return quantiles of shape (group, column, level), as in pandas, and an error bound.

    A quantile interpolates two order statistics. Each is bracketed by an interval (low, high].
    Quantiles where `mask` is False are not queried, and are NaN.
    """
    count = pooled.counts[..., None, None]
    position = (count - 1) * levels[:, None]
    ranks = np.concatenate([np.floor(position), np.ceil(position)], axis=-1)
    # By Chebyshev's inequality, the value of that rank is no further than this from the mean.
    tail_counts = np.maximum(1, np.minimum(ranks + 1, count - ranks))
    radius = 1.001 * np.sqrt(pooled.squares[..., None, None] / tail_counts)
    mean = np.nan_to_num(pooled.mean)[..., None, None]
    low, high = mean - radius, mean + radius
    for _ in range(_PASS_COUNT):
        edges = np.linspace(low, high, _BIN_COUNT + 1, axis=-1)
        inner_edges = np.where(mask[..., None, None], edges[..., 1:-1], -np.inf)
        cumulative = run.run_step("histograms", edges=inner_edges).sum["up_to"]
        bin_index = (cumulative <= ranks[..., None]).sum(axis=-1, keepdims=True)
        low, high = (np.take_along_axis(edges, bin_index + end, -1)[..., 0] for end in (0, 1))
    lower, upper = np.moveaxis(_round_within(low, high), -1, 0)  # the two order statistics
    values = lower + (upper - lower) * (position[..., 0] % 1)
    widths = np.where(mask[..., None], high - low + 4 * np.spacing(np.abs(high)), 0)
    return np.where(mask, values, np.nan), widths.max(axis=(-2, -1))


def _round_within(low: Array, high: Array) -> Array:
    """Return the number with the fewest decimals in each interval, as most data is rounded."""
    middle = best = (low + high) / 2
    for decimals in range(12, -1, -1):
        rounded = middle.round(decimals) + 0.0
        best = np.where((low <= rounded) & (rounded <= high), rounded, best)
    return np.asarray(best)
