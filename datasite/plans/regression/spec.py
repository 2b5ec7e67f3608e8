"""The spec of `Regression`."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from datasite.features.variables import Variable
from datasite.plans.base import PlanSpec
from datasite.plans.wording import describe_variable, describe_variables

Family = Literal["gaussian", "binomial", "poisson"]


class RegressionSpec(PlanSpec, frozen=True, tag="Regress"):
    STEPS: ClassVar[Mapping[str, str]] = {
        "moments": "counts, sums and sums of squares",
        "newton": "the fit's loss and its derivatives",
    }

    features: tuple[Variable, ...]
    target: Variable
    family: Family
    exposure: Variable | None

    @property
    def variables(self) -> tuple[Variable, ...]:
        return *self.features, self.target, *filter(None, [self.exposure])

    def describe(self) -> dict[str, str]:
        kind = {"gaussian": "linear", "binomial": "logistic", "poisson": "Poisson"}[self.family]
        plan = f"A {kind} regression of {describe_variable(self.target)}"
        plan += f", with {self.exposure.name} as exposure" if self.exposure else ""
        return {"Plan": f"{plan}.", "Features": describe_variables(self.features)}
