"""The options of `Evaluation`, and their conversion to a spec."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from datasite.features.variables import Variable
from datasite.models.spec import ModelSpec
from datasite.plans.evaluation.spec import EvaluationSpec
from researcher.errors import StudyError
from researcher.models.model import Model
from researcher.plans.base import Plan
from researcher.plans.evaluation.result import EvaluationResult
from researcher.plans.schema import FederatedSchema


@dataclass(frozen=True)
class Evaluation(Plan[EvaluationResult]):
    """Score a trained model on every row of the sites. The result is an `EvaluationResult`.

    The sites need not have trained the model. The request does not store the weights, so a study
    that is reopened in a new process needs `run(model=model)`.

    Args:
        model: The `model` of a `TrainingResult`, or one from `researcher.load`.
        per_site: Whether to also request each site's confusion matrix. Needs 2 to 45 classes.
    """

    model: Model
    _: KW_ONLY
    per_site: bool = False

    @property
    def run_arguments(self) -> dict[str, Any]:
        return {"model": self.model}

    @property
    def custom_class(self) -> Any:
        return self.model.custom

    def build_spec(self, schema: FederatedSchema) -> EvaluationSpec:
        if not isinstance(self.model, Model):
            raise StudyError("Evaluation takes a result's `model`, or one from `researcher.load`.")
        model_spec = self.model.model_spec
        for variable in model_spec.variables:
            name = variable.name
            columns = schema.get_descriptions(name)
            actual, expected = _describe_type(schema.get_variable(name)), _describe_type(variable)
            has_values = any(column.missing < 1 for column in columns)
            if has_values and actual != expected:
                schema.reject_column(name, f"holds {actual}, but the model needs {expected}.")
            elif columns and not has_values and variable is model_spec.target:
                schema.reject_column(name, "is empty at every site, so nothing can be scored.")
        check_per_site(schema, model_spec, self.per_site)
        return EvaluationSpec(model_spec, bool(self.per_site), person=schema.person)


def _describe_type(variable: Variable) -> str:
    if variable.shape:
        return f"arrays of shape {variable.shape}"
    if variable.kind == "category" and all(isinstance(level, str) for level in variable.levels):
        return "text"
    return "dates" if variable.kind == "date" else "numbers"


def check_per_site(schema: FederatedSchema, model_spec: ModelSpec, per_site: bool) -> None:
    if per_site and not 2 <= len(model_spec.classes) <= 45:
        schema.problems.append(
            "per_site gives confusion matrices, so it needs a target with 2 to 45 classes."
        )
