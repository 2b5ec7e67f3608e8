"""Helpers shared by the differentially private plans: clipping bounds and noisy sums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression

from datasite.data.columns import normalize_name
from datasite.features.variables import Variable
from datasite.privacy.moments import count_sums
from datasite.privacy.spec import Bounds, Limit, Privacy
from datasite_crypto import Array
from researcher.plans.run import PlanRun
from researcher.plans.schema import FederatedSchema
from researcher.reporting.result import Section

BoundsOption = Mapping[str, tuple[Any, Any]]
MIN_SIGNAL_TO_NOISE = 3  # a count below this many noise standard deviations may really be 0
_DEFAULT_RETRIES = 3  # the default, which `submit(retries=)` overrides
_RANGE_MARGIN = 0.25  # a published range excludes the most extreme values


def build_privacy_fields(
    schema: FederatedSchema,
    privacy: Any,
    variables: Sequence[Variable],
    bounds_option: BoundsOption | None,
) -> dict[str, Any]:
    """Return the spec fields that every private plan has: privacy, bounds and retries."""
    if not isinstance(privacy, Privacy):
        schema.problems.append("privacy must be a researcher.Privacy(epsilon=...).")
        privacy = Privacy(1)
    overrides = {normalize_name(name): limits for name, limits in (bounds_option or {}).items()}
    bounded_names = {normalize_name(v.name) for v in variables if v.kind != "category"}
    for name in overrides.keys() - bounded_names:
        schema.reject_column(name, "is named in `bounds`, but is not a numeric or date column.")
    privacy = schema.convert_option("privacy", privacy, Privacy, Privacy(1))
    bounds = [_resolve_bounds(schema, v, overrides.get(normalize_name(v.name))) for v in variables]
    return {"privacy": privacy, "bounds": tuple(bounds), "retries": _DEFAULT_RETRIES}


def check_no_bounds(schema: FederatedSchema, bounds: BoundsOption | None) -> None:
    if bounds:
        schema.problems.append("`bounds` requires `privacy`. Pass both, or neither.")


def estimate_signal_to_noise(schema: FederatedSchema, privacy: Privacy) -> float:
    """Estimate the ratio of the published row count to the noise. Defaults depend on it."""
    return float(schema.row_count * privacy.epsilon / schema.site_count**0.5)


def _resolve_bounds(
    schema: FederatedSchema, variable: Variable, override: Any
) -> tuple[float, float]:
    """Return the clipping bounds: `override` if it is set, else the widened published range."""
    if variable.kind == "category" or variable.name in schema.rejected_columns:
        return 0.0, 1.0
    try:
        limits = _estimate_published_range(schema, variable) if override is None else override
        low, high = map(_to_epoch_days if variable.kind == "date" else float, limits)
    except TypeError, ValueError:
        low = high = 0.0
    if not low < high:
        problem = "has no published range" if override is None else f"has the bounds {override!r}"
        advice = f"Pass bounds={{{variable.name!r}: (low, high)}}, from prior knowledge"
        schema.reject_column(variable.name, f"{problem}, but privacy needs a range. {advice}.")
        return 0.0, 1.0
    low, high = schema.convert_option("bounds", (low, high), tuple[Limit, Limit], (0.0, 1.0))
    return low, high


def _estimate_published_range(schema: FederatedSchema, variable: Variable) -> Sequence[Any]:
    columns = [column for column in schema.get_descriptions(variable.name) if column.missing < 1]
    if not columns:
        return 0, 1
    values = [v for c in columns for v in ([c.low, c.high] if c.HasField("low") else c.numbers)]
    if variable.kind == "date":
        years = min(values), max(values) + 1
        margin = _RANGE_MARGIN * (years[1] - years[0])
        return [np.datetime64(round(y - 1970), "Y") for y in (years[0] - margin, years[1] + margin)]
    low, high = min(values), max(values)
    if low < high and all(column.numbers and not column.rare_values for column in columns):
        return low, high
    margin = _RANGE_MARGIN * (high - low) or max(1, abs(low))
    return 0 if 0 <= low < margin else low - margin, high + margin


def _to_epoch_days(date: Any) -> float:
    since_epoch = pd.to_datetime(date, utc=True) - pd.Timestamp(0, tz="UTC")
    return float(since_epoch / pd.Timedelta(1, "D"))


@dataclass(frozen=True)
class NoisySums:
    """Sums over all sites, each with the standard deviation of the noise per element."""

    totals: Mapping[str, Array]
    noise_stds: Mapping[str, float]


def average_rounds(run: PlanRun, step: str, rounds: int, **arguments: Any) -> NoisySums:
    """Run `step` for `rounds` rounds and average the sums, which reduces their noise."""
    completed, totals, variances = run.load_summary(step) or (0, {}, {})
    for number in range(completed + 1, rounds + 1):
        sums = run.run_step(step, **arguments).sum
        totals = {name: totals.get(name, 0) + total for name, total in sums["totals"].items()}
        variances = sums["variances"]
        run.checkpoint_summary(step, (number, totals, variances))
    return NoisySums(
        {name: np.divide(total, rounds) for name, total in totals.items()},
        {name: (variance / rounds) ** 0.5 for name, variance in variances.items()},
    )


def split_by_variable(variables: Sequence[Variable], sums: Array) -> list[tuple[Array, Array]]:
    """Split the `moments` sums into each variable's missing count and its other sums.

    If no description reports a missing value, the count is pure noise and is set to 0.
    """
    parts = np.split(sums, np.cumsum([count_sums(v) for v in variables])[:-1], axis=-1)
    pairs = zip(variables, parts, strict=True)
    return [(part[..., 0] * v.has_missing_indicator, part[..., 1:]) for v, part in pairs]


def unscale_from_unit_range(bounds: Bounds, index: int, scaled: Array) -> Array:
    """Map `scaled` from [-1, 1] back to the range `bounds[index]`."""
    low, high = bounds[index]
    return np.asarray(low + (scaled + 1) * (high - low) / 2)


def project_non_negative(counts: Array) -> Array:
    """Project noisy `counts` onto non-negative values.

    This uses isotonic regression of their cumulative sum. Clipping each count at 0 would bias
    every empty bin upwards.
    """
    cumulative = isotonic_regression(counts.cumsum()).x
    return np.asarray(np.diff(cumulative.clip(0), prepend=0))


def build_privacy_section(privacy: Privacy) -> Section:
    cost = pd.DataFrame({"value": {"epsilon": privacy.epsilon, "delta": privacy.delta}})
    return Section("Differential privacy (every statistic includes noise)", cost, in_summary=True)
