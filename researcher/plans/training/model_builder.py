"""Builds a model spec from a researcher's options, and tests it before it is submitted."""

from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import nn

from datasite.core.errors import DatasiteError
from datasite.core.text import escape_text, format_list
from datasite.data.columns import normalize_name
from datasite.features.variables import Variable, get_input_shape
from datasite.models import networks
from datasite.models.methods import Method
from datasite.models.spec import CNN, MLP, Architecture, Custom, Linear, ModelSpec
from researcher.models.model import as_module_class
from researcher.plans.schema import FederatedSchema, Levels

_ARCHITECTURES: dict[str, type[Linear | MLP | CNN]] = {"linear": Linear, "mlp": MLP, "cnn": CNN}
_MAX_INPUTS = 1_000_000
_RESHAPING_OPERATIONS = ("View", "Squeeze", "Select", "Reshape", "Sub")


def build_model_spec(
    schema: FederatedSchema,
    target: Variable,
    names: Sequence[str],
    categorical: Sequence[str],
    levels: Levels | None,
    model: Any,
    method: Any,
) -> ModelSpec:
    features = [schema.get_feature(name, categorical, levels) for name in names]
    schema.check_option_names(categorical, levels, variables=[*features, target])
    if normalize_name(target.name) in map(normalize_name, names):
        schema.reject_column(target.name, "is the target, so it cannot be a feature too.")
    if not features:
        schema.problems.append("There are no features. Name at least one.")
    if (images := [f for f in features if f.is_image]) and len(features) > 1:
        schema.problems.append(
            f"An image must be the only feature, but these are {format_list(names)}. "
            f"Pass features=[{images[0].name!r}]."
        )
    features = images[:1] or features or [Variable("none")]
    if not as_module_class(model):  # a custom class expects exactly one input per number
        for index, feature in enumerate(features):
            has_missing = schema.has_missing_values(feature.name) and not feature.is_image
            features[index] = msgspec.structs.replace(feature, has_missing_indicator=has_missing)
    method = method() if isinstance(method, type) else method
    method = schema.convert_option("method", method, Method, None)
    architecture = _resolve_architecture(schema, model, features)
    if model is None and method and method.REGULARIZES:
        architecture = msgspec.structs.replace(architecture, dropout=0.0)
    return ModelSpec(tuple(features), target, architecture, method)


def _resolve_architecture(
    schema: FederatedSchema, model: Any, features: list[Variable]
) -> Architecture:
    is_2d_image = len(get_input_shape(features)) == 3
    if custom := as_module_class(model):
        return Custom(custom.__name__)
    if model is None:
        model = CNN if is_2d_image else MLP
    model = _ARCHITECTURES.get(model.lower(), model) if isinstance(model, str) else model
    model = model() if model in _ARCHITECTURES.values() else model
    if not isinstance(model, Linear | MLP | CNN):
        advice = "Pass 'linear', 'mlp', 'cnn', or an nn.Module class."
        if isinstance(model, nn.Module):
            advice = "Pass its class, which the owners can read, and its weights as run(start=...)."
        schema.problems.append(f"model is a {type(model).__name__}. {advice}")
        return Linear()
    if isinstance(model, CNN) and not is_2d_image:
        schema.problems.append("A CNN needs one array of 2-D images. Use model='mlp'.")
        return Linear()
    checked: Architecture = schema.convert_option("model", model, Architecture, Linear())
    return checked


def check_model(
    schema: FederatedSchema, model_spec: ModelSpec, custom: type[nn.Module] | None
) -> None:
    """Build a custom model and run one batch through it. Add any problem to `schema`."""
    shape = model_spec.input_shape
    if shape[0] > _MAX_INPUTS:
        schema.problems.append(f"The features make over {_MAX_INPUTS:,} inputs. Use fewer.")
    if not custom:
        return
    try:
        with torch.random.fork_rng([]):
            network = networks.get_members(networks.build_network(model_spec, custom))[0]
            x = torch.randn(5, *shape)
            output = networks.compute_outputs(network, x, len(model_spec.classes))
    except DatasiteError as error:
        if model_spec.target.name not in schema.rejected_columns:
            schema.problems.append(str(error))
    except Exception as error:
        if not schema.rejected_columns & {feature.name for feature in model_spec.features}:
            schema.problems.append(
                f"{custom.__name__} fails on 5 rows, as a float32 tensor of shape {(5, *shape)}: "
                f"{escape_text(f'{type(error).__name__}: {error}')}. A category takes an input for "
                "each level, and one more. Define __init__(self, inputs, outputs) to get the sizes."
            )
    else:
        if not output.requires_grad:
            schema.problems.append(f"{custom.__name__} has no parameters to train.")
        elif model_spec.classes and _returns_probabilities(output):
            schema.problems.append(
                f"{custom.__name__} returns probabilities. Leave out its last sigmoid or softmax: "
                "the loss works on logits."
            )


def _returns_probabilities(output: torch.Tensor) -> bool:
    """Return whether the last operation, apart from reshaping, is a sigmoid or softmax."""
    operation = output.grad_fn
    while operation and operation.name().startswith(_RESHAPING_OPERATIONS):
        operation = operation.next_functions[0][0]
    return bool(operation and operation.name().startswith(("Sigmoid", "Softmax")))
