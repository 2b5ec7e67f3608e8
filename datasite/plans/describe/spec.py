"""The spec of `Describe`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from msgspec import Meta

from datasite.core.text import format_list
from datasite.features.variables import Features, Variable
from datasite.plans.base import PlanSpec
from datasite.plans.wording import describe_variable, describe_variables

Quantiles = Annotated[tuple[Annotated[float, Meta(gt=0, lt=1)], ...], Meta(max_length=99)]


class DescribeSpec(PlanSpec, frozen=True, tag="Summarise"):
    STEPS: ClassVar[Mapping[str, str]] = {
        "counts": "rows and people in each group and level",
        "moments": "counts, sums and sums of squares",
        "histograms": "counts of the values below given edges",
        "products": "sums of products of two columns",
    }
    CAVEAT: ClassVar[str] = (
        "Small counts and extremes are withheld by the researcher's client. A changed one could "
        "read them, for all sites together."
    )

    columns: Features
    by: Variable | None
    quantiles: Quantiles
    correlations: bool

    @property
    def variables(self) -> tuple[Variable, ...]:
        return *self.columns, *filter(None, [self.by])

    @property
    def numeric_columns(self) -> list[Variable]:
        """The columns that have a mean."""
        return [column for column in self.columns if column.kind != "category"]

    def describe(self) -> dict[str, str]:
        statistics = ["counts", *["means", "standard deviations"] * bool(self.numeric_columns)]
        if self.numeric_columns and self.quantiles:
            statistics.append(f"quantiles ({', '.join(f'{100 * q:g}%' for q in self.quantiles)})")
        statistics += ["correlations"] * self.correlations
        plan = f"Describe the data: {format_list(statistics)}"
        plan += f", for each value of {describe_variable(self.by)}" if self.by else ""
        return {"Plan": f"{plan}.", "Of": describe_variables(self.columns)}
