"""The driver of private `Describe`. The sites' noise replaces the withholding of small counts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from datasite.features.variables import OTHER, get_labels
from datasite.plans.private_describe.spec import PrivateDescribeSpec
from datasite_crypto import Array
from researcher.plans import privacy
from researcher.plans.describe import driver as describe
from researcher.plans.privacy import MIN_SIGNAL_TO_NOISE
from researcher.plans.private_describe.result import PrivateDescribeResult
from researcher.plans.run import PlanRun, StepSpec


def build_steps(spec: PrivateDescribeSpec, arguments: Mapping[str, Any]) -> dict[str, StepSpec]:
    return {name: StepSpec({}, rounds) for name, rounds in spec.rounds_per_step.items()}


def run_plan(spec: PrivateDescribeSpec, run: PlanRun) -> PrivateDescribeResult:
    run.progress.update_bar("Describing", 0, 1)
    noisy = privacy.average_rounds(run, "noisy_figures", spec.rounds_per_step["noisy_figures"])
    run.progress.update_bar("Describing", 1, 1)
    groups = describe.get_group_labels(spec)
    people, noise = noisy.totals["people"], noisy.noise_stds
    statistics, categories, numeric_index = {}, {}, 0
    parts = privacy.split_by_variable(spec.columns, noisy.totals["moments"])
    for index, (column, (missing, sums)) in enumerate(zip(spec.columns, parts, strict=True)):
        missing_count = missing.clip(0)
        present_count = (people - missing_count).clip(0)
        statistics[column.name] = {"count": present_count.round(), "missing": missing_count.round()}
        if column.kind == "category":
            counts, labels = sums.T.clip(0).round(), [*get_labels(column), OTHER]
            categories[column.name] = pd.DataFrame(counts, labels, groups, "Int64")
        else:
            histograms = noisy.totals["histograms"][:, numeric_index] if spec.quantiles else None
            statistics[column.name] |= _compute_statistics(
                spec, index, people - missing, sums, noise["moments"], histograms
            )
            numeric_index += 1
    correlations = None
    if spec.correlations:
        matrix = describe.compute_pearson(noisy.totals["products"])
        matrix[noisy.totals["products"][0] < MIN_SIGNAL_TO_NOISE * noise["products"]] = np.nan
        matrix = (matrix + matrix.T) / 2
        np.fill_diagonal(matrix, 1)
        names = [column.name for column in spec.numeric_columns]
        correlations = pd.DataFrame(matrix, names, names)
    # The last two groups, (other) and (missing), are usually empty and then contain only noise.
    is_named_level = np.arange(len(groups)) < max(1, len(groups) - 2)
    group_mask = is_named_level | (people > MIN_SIGNAL_TO_NOISE * noise["people"])
    tables = describe.build_tables(spec, statistics, categories, group_mask)
    count_noise = float(np.hypot(noise["people"], noise["moments"]))
    return PrivateDescribeResult(run.study_facts, *tables, correlations, spec, count_noise)


def _compute_statistics(
    spec: PrivateDescribeSpec,
    index: int,
    count: Array,
    sums: Array,
    noise: float,
    histograms: Array | None,
) -> dict[str, Array]:
    low, high = spec.bounds[index]
    count = np.where(count > MIN_SIGNAL_TO_NOISE * noise, count, np.nan)
    mean, square = (sums[:, 0] / count).clip(-1, 1), (sums[:, 1] / count + 1) / 2
    variance = np.where(square > mean**2, np.minimum(square, 1) - mean**2, np.nan)
    statistics = {
        "mean": privacy.unscale_from_unit_range(spec.bounds, index, mean),
        "std": np.sqrt(variance) * (high - low) / 2,
    }
    if histograms is not None:
        edges = np.linspace(low, high, spec.bins + 1)
        ranks = [np.append(0, privacy.project_non_negative(h).cumsum()) for h in histograms]
        for level in spec.quantiles:
            values = [np.interp(level * cumulative[-1], cumulative, edges) for cumulative in ranks]
            statistics[describe.format_quantile(level)] = np.where(np.isnan(count), np.nan, values)
        statistics["resolution"] = np.full(len(count), edges[1] - edges[0])
    statistics["noise"] = noise * np.sqrt(1 + 2 * mean**2) / count * (high - low) / 2
    return statistics | {"low": np.full(len(count), low), "high": np.full(len(count), high)}
