"""The options of `Regression`, and their conversion to a spec."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from datasite.data.columns import normalize_name
from datasite.plans.regression.spec import Family, RegressionSpec
from researcher.plans.base import Plan
from researcher.plans.regression.result import RegressionResult
from researcher.plans.schema import FederatedSchema, Levels


@dataclass(frozen=True)
class Regression(Plan[RegressionResult]):
    """Fit a generalised linear model to the pooled rows. The result is a `RegressionResult`.

    Rows with a missing value in any of the model's columns are excluded.

    Args:
        target: The response column.
        features: The predictor columns. By default, all but the target, exposure and person.
        family: By default "binomial" for a target with two values, and otherwise "gaussian".
        categorical: Numeric columns to treat as categories. Text columns always are.
        levels: The levels of a category, by column name. By default, those that sites publish.
        exposure: For "poisson", the column that the counts are rates of, such as years at risk.
    """

    target: str
    features: Sequence[str] | None = None
    family: Literal["binomial", "gaussian", "poisson"] | None = None
    _: KW_ONLY
    categorical: Sequence[str] = ()
    levels: Levels | None = None
    exposure: str | None = None

    def build_spec(self, schema: FederatedSchema) -> RegressionSpec:
        names = schema.resolve_names(self.features, exclude=[self.target, self.exposure])
        categorical = schema.resolve_names(self.categorical)
        features = [schema.get_feature(name, categorical, self.levels) for name in names]
        family: Any = self.family
        if family is None:
            as_category = schema.get_variable(self.target, [self.target], self.levels)
            is_text = any(isinstance(level, str) for level in as_category.levels)
            is_discrete = schema.is_classification_target(self.target)
            is_binary = is_discrete and len(as_category.levels) <= 2
            family = "binomial" if is_text or is_binary else "gaussian"
        family = schema.convert_option("family", family, Family, "gaussian")
        target = schema.get_target(self.target, family == "binomial", self.levels)
        if len(target.levels) > 2:
            problem = f"has {len(target.levels)} classes, and a binomial regression needs two."
            schema.reject_column(target.name, f"{problem} Use Training, or another family.")
        exposure = schema.get_target(self.exposure, False, None) if self.exposure else None
        if exposure and family != "poisson":
            schema.problems.append("`exposure` requires family='poisson'.")
        for feature in features:
            if feature.shape:
                schema.reject_column(feature.name, "holds an array for each row. Use Training.")
            if normalize_name(feature.name) == normalize_name(target.name):
                schema.reject_column(feature.name, "is the target, so it cannot be a feature too.")
        schema.check_option_names(categorical, self.levels, variables=[*features, target])
        return RegressionSpec(tuple(features), target, family, exposure, person=schema.person)
