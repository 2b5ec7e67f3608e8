"""The options of `Describe`, and their conversion to a spec."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import msgspec
import numpy as np

from datasite.plans.describe.spec import DescribeSpec, Quantiles
from datasite.plans.private_describe.spec import PrivateDescribeSpec
from datasite.privacy.spec import Privacy
from researcher.plans import privacy
from researcher.plans.base import Plan
from researcher.plans.describe.result import DescribeResult
from researcher.plans.privacy import BoundsOption
from researcher.plans.schema import FederatedSchema, Levels

_MAX_DEFAULT_CORRELATION_COLUMNS = 200


@dataclass(frozen=True)
class Describe(Plan[DescribeResult]):
    """Compute summary statistics of the pooled rows. The result is a `DescribeResult`.

    Args:
        columns: The columns to describe. By default, all but `by`, arrays and the person column.
        by: A categorical column to group the rows by.
        categorical: Numeric columns to treat as categories. Text columns always are.
        levels: The levels of a category, by column name. By default, those that sites publish.
        quantiles: The quantile levels to compute, between 0 and 1.
        correlations: Whether to compute Pearson correlations. By default they are computed for
            up to 200 numeric columns, unless `privacy` is set.
        privacy: The differential privacy parameters. With them, the result is a
            `PrivateDescribeResult`.
        bounds: With `privacy`, the `(low, high)` range to clip a column to, by column name. By
            default it is derived from the published range.
    """

    columns: Sequence[str] | None = None
    _: KW_ONLY
    by: str | None = None
    categorical: Sequence[str] = ()
    levels: Levels | None = None
    quantiles: Sequence[float] = (0.25, 0.5, 0.75)
    correlations: bool | None = None
    privacy: Privacy | None = None
    bounds: BoundsOption | None = None

    def build_spec(self, schema: FederatedSchema) -> DescribeSpec:
        names = schema.resolve_names(self.columns, exclude=[self.by])
        categorical = schema.resolve_names(self.categorical)
        columns = [schema.get_variable(name, categorical, self.levels) for name in names]
        for column in columns:
            if column.shape and self.columns is not None:
                schema.reject_column(column.name, "holds an array for each row. Leave it out.")
        if not (columns := [column for column in columns if not column.shape]):
            schema.problems.append("There is no scalar column to describe.")
        by = schema.get_feature(self.by, [self.by], self.levels) if self.by else None
        if by and by.kind != "category":
            schema.reject_column(by.name, "is not a category, as `by` requires.")
        variables = [*columns, by] if by else columns
        schema.check_option_names(categorical, self.levels, variables=variables)
        numeric_count = sum(column.kind != "category" for column in columns)
        correlate = self.correlations
        if correlate is None and self.privacy is None:  # they cost a third of the budget
            correlate = numeric_count <= _MAX_DEFAULT_CORRELATION_COLUMNS
        quantiles = schema.convert_option("quantiles", self.quantiles, Quantiles, ())
        quantiles = tuple(sorted(set(quantiles)))
        correlations = bool(correlate) and numeric_count > 1
        spec = DescribeSpec(tuple(columns), by, quantiles, correlations, person=schema.person)
        if self.privacy is None:
            privacy.check_no_bounds(schema, self.bounds)
            return spec
        flagged_columns = (
            msgspec.structs.replace(c, has_missing_indicator=schema.has_missing_values(c.name))
            for c in columns
        )
        spec = msgspec.structs.replace(spec, columns=tuple(flagged_columns))
        fields = privacy.build_privacy_fields(schema, self.privacy, spec.variables, self.bounds)
        group_count = len(by.levels) + 1 if by else 1
        signal_to_noise = privacy.estimate_signal_to_noise(schema, fields["privacy"]) / group_count
        bins = int(np.clip((signal_to_noise / max(numeric_count, 1) ** 0.5) ** 0.45, 8, 256))
        return PrivateDescribeSpec(**msgspec.structs.asdict(spec), **fields, bins=bins)
