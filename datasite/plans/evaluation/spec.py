"""The spec of `Evaluation`."""

from collections.abc import Mapping
from typing import ClassVar

import msgspec

from datasite.features.variables import Variable
from datasite.models.spec import Custom, ModelSpec
from datasite.plans.base import PlanSpec
from datasite.plans.wording import describe_model


class EvaluationSpec(PlanSpec, frozen=True, tag="Evaluate"):
    STEPS: ClassVar[Mapping[str, str]] = {
        "score": "counts of right and wrong predictions, by their confidence"
    }

    model_spec: ModelSpec = msgspec.field(name="blueprint")
    per_site: bool

    @property
    def variables(self) -> tuple[Variable, ...]:
        return self.model_spec.variables

    @property
    def custom_model(self) -> Custom | None:
        return self.model_spec.model if isinstance(self.model_spec.model, Custom) else None

    def describe(self) -> dict[str, str]:
        return describe_model("Score a trained model, on all rows, that predicts", self.model_spec)
