"""Human-readable descriptions of spec fields, for the owner's review and the report."""

from collections.abc import Sequence

import msgspec

from datasite.core.structs import TaggedStruct
from datasite.core.text import format_list, quote_level
from datasite.features.variables import Variable, get_level_names
from datasite.models.spec import Custom, ModelSpec


def describe_model(purpose: str, model_spec: ModelSpec) -> dict[str, str]:
    """Return the lines of a plan with a model. `purpose` is a sentence that lacks the target."""
    model = model_spec.model
    name = f"The researcher's own {model.name}" if isinstance(model, Custom) else None
    return {
        "Plan": f"{purpose} {describe_variable(model_spec.target)}.",
        "Features": describe_variables(model_spec.features),
        "Model": name or describe_struct(model),
    } | ({"Method": describe_struct(model_spec.method)} if model_spec.method else {})


def describe_struct(struct: TaggedStruct) -> str:
    """Return the struct's class name, with each option that is set."""
    options = [
        f"{name.replace('_', ' ')} {_describe_value(value)}"
        for name, value in msgspec.structs.asdict(struct).items()
        if value or (name, value) == ("beta", 0)
    ]
    return type(struct).__name__ + (f" ({'; '.join(options)})" if options else "")


def _describe_value(value: object) -> str:
    if isinstance(value, TaggedStruct):
        return describe_struct(value)
    return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def describe_variables(variables: Sequence[Variable]) -> str:
    return format_list(map(describe_variable, variables), None)


def describe_variable(variable: Variable) -> str:
    """Return the name with every level, since each level gets a count of its own."""
    levels = [*map(quote_level, get_level_names(variable)[:-1])]
    details = ", ".join(levels) or " x ".join(map(str, variable.shape))
    return f"{variable.name} ({details})" if details else variable.name
