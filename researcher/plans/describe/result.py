"""The result of `Describe`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import pandas as pd

from researcher.reporting import plots
from researcher.reporting.result import Result, Section

MIN_PERSON_COUNT = 10
_DATE_ONLY_MIN_STD = pd.Timedelta(days=10)


@dataclass(frozen=True, eq=False, repr=False)
class DescribeResult(Result):
    """Summary statistics of the pooled rows.

    A statistic that is based on fewer than 10 people, or would reveal such a count, is NaN or NA.

    Attributes:
        study_facts: The study's purpose, request ID, dataset and sites.
        table: The statistics, in the layout of pandas' `describe()`, or `groupby(by).describe()`.
            `resolution` bounds the error of the quantiles. There is no minimum or maximum.
        categories: For each categorical column, the row count of each level (by group, with `by`).
        correlations: Pearson correlations over pairwise complete rows, or None if not computed.
    """

    study_facts: Mapping[str, str]
    table: pd.DataFrame
    categories: Mapping[str, pd.Series[int] | pd.DataFrame]
    correlations: pd.DataFrame | None

    def build_sections(self) -> list[Section]:
        table = self.table.T
        if isinstance(table.index, pd.MultiIndex):
            table = pd.concat({name: self.table[name] for name in table.index.unique(0)})
        table = _drop_time_of_day(table)
        sections = [Section("Columns", table, note=self._note, missing_text="-", in_summary=True)]
        for name, counts in self.categories.items():
            table = pd.DataFrame(counts)
            sections.append(Section(name, table, missing_text="withheld", in_summary=True))
        if self.correlations is not None:
            draw = partial(plots.plot_correlations, self.correlations)
            sections.append(Section("Correlations", draw=draw, in_summary=True))
        return sections

    @property
    def _note(self) -> str:
        return (
            "A dash marks a statistic that does not apply, or is withheld because it is based on "
            f"fewer than {MIN_PERSON_COUNT} people or would reveal such a count. A quantile is "
            "exact to within the resolution."
        )


def _drop_time_of_day(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the time of day in rows whose standard deviation exceeds `_DATE_ONLY_MIN_STD`."""
    cells = table.to_numpy(object, copy=True)
    for row, std in zip(cells, table.get("std", ()), strict=False):
        if isinstance(std, pd.Timedelta) and std > _DATE_ONLY_MIN_STD:
            row[:] = [cell.date() if isinstance(cell, pd.Timestamp) else cell for cell in row]
    return pd.DataFrame(cells, table.index, table.columns, object)
