"""The result of `Regression`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import pandas as pd

from datasite.core.text import format_list, quote_level
from datasite.features.variables import get_level_names
from datasite.plans.regression.spec import RegressionSpec
from researcher.reporting import plots
from researcher.reporting.result import Result, Section


@dataclass(frozen=True, eq=False, repr=False)
class RegressionResult(Result):
    """The coefficients of a generalised linear model.

    Attributes:
        study_facts: The study's purpose, request ID, dataset and sites.
        spec: The spec that the owners approved.
        table: A row for each term, with `coef`, `std_err`, `p_value`, and the 95% confidence
            interval from `low` to `high`.
        metrics: `rows`, `rows_left_out`, and `r_squared` (gaussian) or `log_likelihood`.
        references: For each categorical feature, the level that the others are compared with.
    """

    study_facts: Mapping[str, str]
    spec: RegressionSpec
    table: pd.DataFrame
    metrics: Mapping[str, float]
    references: Mapping[str, str]

    def build_sections(self) -> list[Section]:
        fit = pd.DataFrame({"value": self.metrics}).rename(index=lambda n: n.replace("_", " "))
        target, note = self.spec.target, ""
        if target.levels:
            note += f"The event is {target.name} = {quote_level(get_level_names(target)[1])}. "
        if self.references:
            baselines = (f"{name} = {quote_level(v)}" for name, v in self.references.items())
            note += f"Levels are compared with {format_list(baselines, None)}. "
        note += "low and high bound a 95% interval."
        if self.spec.person:
            note += " It assumes independent rows, so repeated rows of a person make it too narrow."
        slopes = self.table.iloc[1:]
        draw = partial(plots.plot_coefficients, slopes) if 0 < len(slopes) <= 60 else None
        return [
            Section("Method", facts=self.spec.describe()),
            Section("Coefficients", self.table, draw, note=note, in_summary=True),
            Section("Fit", fit, note="Rows with a missing value are left out.", in_summary=True),
        ]
