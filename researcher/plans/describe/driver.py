"""The driver of `Describe`: pooled counts, moments, quantiles and correlations."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from datasite.features.encoding import MICROSECONDS_PER_DAY
from datasite.features.variables import OTHER, Variable, get_labels
from datasite.plans.describe.spec import DescribeSpec
from datasite_crypto import Array
from researcher.plans.describe.result import MIN_PERSON_COUNT, DescribeResult
from researcher.plans.run import PlanRun, StepSpec
from researcher.plans.solvers import moments, quantiles

MISSING = "(missing)"
_DURATION_STATISTICS = ("std", "resolution", "noise")


def get_group_labels(spec: DescribeSpec) -> list[Any]:
    return [*get_labels(spec.by), OTHER, MISSING] if spec.by else ["all"]


def build_steps(spec: DescribeSpec, arguments: Mapping[str, Any]) -> dict[str, StepSpec]:
    columns, group_count = spec.numeric_columns, len(get_group_labels(spec))
    steps = {"counts": StepSpec({})}
    if columns:
        steps["moments"] = moments.build_step(columns, group_count)
    if columns and spec.quantiles:
        steps["histograms"] = quantiles.build_step(group_count, len(columns), len(spec.quantiles))
    if spec.correlations:
        centre, scale = np.zeros(len(columns)), np.full(len(columns), np.inf)
        steps["products"] = StepSpec({"centre": centre, "scale": scale})
    return steps


def run_plan(spec: DescribeSpec, run: PlanRun) -> DescribeResult:
    run.progress.update_bar("Describing", 0, 3)
    counts = run.run_step("counts").sum
    rows, people = counts["rows"], counts["people"]
    groups, index = get_group_labels(spec), 1
    # Withhold all statistics of a withheld group, so that no sum of cells reveals its count.
    withheld_groups = _compute_withheld_mask(people[:, 0])
    statistics: dict[str, dict[str, Array]] = {}
    categories, person_counts = {}, {}
    for column in spec.columns:
        withheld = withheld_groups | _compute_withheld_mask(people[:, index])
        present = np.where(withheld, np.nan, rows[:, index])
        statistics[column.name] = {"count": present, "missing": rows[:, 0] - present}
        person_counts[column] = np.where(withheld, 0, people[:, index])
        cells = slice(index + 1, index + 1 + len(column.levels) + bool(column.levels))
        if column.levels:
            mask = _compute_withheld_mask(people[:, cells]) | withheld[:, None]
            level_counts = np.where(mask, np.nan, rows[:, cells])
            table = pd.DataFrame(level_counts.T, [*get_labels(column), OTHER], groups, "Int64")
            categories[column.name] = table[rows[:, cells].any(axis=0)]
        index = cells.stop
    correlations = None
    if columns := spec.numeric_columns:
        run.progress.update_bar("Describing", 1, 3)
        pooled = moments.compute_pooled_moments(run, columns, len(groups))
        column_people = np.column_stack([person_counts[column] for column in columns])
        run.progress.update_bar("Describing", 2, 3)
        for name, values in _compute_statistics(spec, run, pooled, column_people).items():
            for column, by_group in zip(columns, values.T, strict=True):
                statistics[column.name][name] = by_group
        if spec.correlations:
            correlations = _compute_correlations(columns, run, pooled, column_people.sum(axis=0))
    run.progress.update_bar("Describing", 3, 3)
    tables = build_tables(spec, statistics, categories, rows[:, 0] > 0)
    return DescribeResult(run.study_facts, *tables, correlations)


def build_tables(
    spec: DescribeSpec,
    statistics: Mapping[str, dict[str, Array]],
    categories: Mapping[str, pd.DataFrame],
    group_mask: Array,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the statistics table and each category's counts, for the groups in `group_mask`."""
    groups = get_group_labels(spec)
    tables = {
        c.name: _build_column_table(c, statistics[c.name], groups)[group_mask] for c in spec.columns
    }
    if spec.by:
        table = pd.concat(tables, axis=1).rename_axis(spec.by.name)
        return table, {name: frame.loc[:, group_mask] for name, frame in categories.items()}
    order = max((list(table) for table in tables.values()), key=len)
    table = pd.DataFrame({name: frame.iloc[0] for name, frame in tables.items()}, index=order)
    return table, {name: frame["all"].rename("count") for name, frame in categories.items()}


def format_quantile(level: float) -> str:
    return f"{100 * level:.10g}%"


def _compute_withheld_mask(people: Array) -> Array:
    """Mask small cells, and enough others that no row or column total reveals a small count."""
    mask = (people > 0) & (people < MIN_PERSON_COUNT)
    cells, mask_2d = np.atleast_2d(people), np.atleast_2d(mask)
    # Each row and column, with its view of `mask`.
    lines = [*zip(cells, mask_2d, strict=True), *zip(cells.T, mask_2d.T, strict=True)]
    changed = True
    while changed:
        changed = False
        for line, masked in lines:
            others = np.flatnonzero((line > 0) & ~masked)
            exposed = masked.sum() == 1 or 0 < line[masked].sum() < MIN_PERSON_COUNT
            if exposed and len(others):
                masked[others[line[others].argmin()]] = changed = True
    return np.asarray(mask)


def _compute_statistics(
    spec: DescribeSpec, run: PlanRun, pooled: moments.PooledMoments, people: Array
) -> dict[str, Array]:
    has_min_count = people >= MIN_PERSON_COUNT
    with np.errstate(all="ignore"):
        std = np.sqrt(pooled.squares / (pooled.counts - 1))
    statistics = {"mean": pooled.mean, "std": std}
    if spec.quantiles:
        levels = np.array(spec.quantiles)
        # A quantile near 0 or 1 would reveal one of the few most extreme values.
        is_releasable = np.minimum(levels, 1 - levels) * people[..., None] >= MIN_PERSON_COUNT / 4
        is_releasable &= has_min_count[..., None]
        estimates, resolution = quantiles.find_quantiles(run, pooled, levels, is_releasable)
        statistics |= {format_quantile(q): estimates[..., i] for i, q in enumerate(spec.quantiles)}
        statistics["resolution"] = resolution
    return {name: np.where(has_min_count, values, np.nan) for name, values in statistics.items()}


def _compute_correlations(
    columns: Sequence[Variable], run: PlanRun, pooled: moments.PooledMoments, people: Array
) -> pd.DataFrame:
    """Return Pearson correlations over pairwise complete rows, ignoring the groups."""
    count, means = np.maximum(pooled.counts.sum(axis=0), 1), np.nan_to_num(pooled.mean)
    centre = (pooled.counts * means).sum(axis=0) / count
    squares = (pooled.squares + pooled.counts * (means - centre) ** 2).sum(axis=0)
    scale = np.where(squares > 0, np.sqrt(squares / count), 1)
    products = run.run_step("products", centre=centre, scale=scale).sum["products"]
    n, matrix = products[0], compute_pearson(products)
    rows_per_person = count / np.maximum(people, 1)
    matrix[n < MIN_PERSON_COUNT * np.minimum.outer(rows_per_person, rows_per_person)] = np.nan
    matrix[people < MIN_PERSON_COUNT] = matrix[:, people < MIN_PERSON_COUNT] = np.nan
    names = [column.name for column in columns]
    return pd.DataFrame(matrix, names, names)


def compute_pearson(products: Array) -> Array:
    """Return the correlation matrix from pairwise counts, sums, squares and cross products."""
    n, x, xx, xy = products
    with np.errstate(all="ignore"):
        squares = xx - x * x / n
        squares[squares < 1e-12 * np.abs(xx)] = np.nan
        return np.asarray(np.clip((xy - x * x.T / n) / np.sqrt(squares * squares.T), -1, 1))


def _build_column_table(
    column: Variable, statistics: dict[str, Array], groups: list[Any]
) -> pd.DataFrame:
    """Return one column's statistics by group. For a date, convert days to pandas time types."""
    table = pd.DataFrame(statistics, groups)
    for name in list(table)[2:] if column.kind == "date" else ():
        span = pd.to_timedelta((table[name] * MICROSECONDS_PER_DAY).round(-6), "us")
        table[name] = span if name in _DURATION_STATISTICS else pd.Timestamp(0, unit="s") + span
    return table
