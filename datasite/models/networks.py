"""The built-in architectures, and the conversion of outputs to losses and predictions."""

import inspect
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from datasite.core.errors import DatasiteError
from datasite.models.spec import CNN, MLP, Custom, ModelSpec

ModelFactory = Callable[..., nn.Module]
Parameters = dict[str, Tensor]


class EnsembleNetwork(nn.ModuleList):
    """An ensemble's networks. Each is trained and averaged on its own."""


def get_members(network: nn.Module) -> list[nn.Module]:
    return list(network) if isinstance(network, EnsembleNetwork) else [network]


def build_network(spec: ModelSpec, custom_class: ModelFactory | None) -> nn.Module:
    """Return a new network, initialised from torch's global RNG."""
    return spec.uncertainty.build_network(spec, custom_class)


def build_plain_network(
    spec: ModelSpec, custom_class: ModelFactory | None, dropout: float | None = None
) -> nn.Module:
    """Return the architecture with no uncertainty method. `dropout` overrides its own rate."""
    shape, model, output_count = spec.input_shape, spec.model, spec.output_count
    if isinstance(model, Custom):
        assert custom_class is not None
        parameters = inspect.signature(custom_class).parameters.values()
        arity = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        return custom_class(*[shape if len(shape) > 1 else shape[0], output_count][:arity])
    layers: list[nn.Module] = []
    hidden, own_dropout = (model.hidden, model.dropout) if isinstance(model, MLP | CNN) else ((), 0)
    dropout = own_dropout if dropout is None else dropout
    for channels in model.channels if isinstance(model, CNN) else ():
        # Pooling before ReLU gives the same result for a quarter of the work.
        layers += [nn.Conv2d(shape[0], channels, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True)]
        layers += [nn.ReLU(), *_build_dropout(dropout)]
        shape = (channels, *(math.ceil(side / 2) for side in shape[1:]))
    if len(shape) > 1:
        layers.append(nn.Flatten())
    width = math.prod(shape)
    for next_width in hidden:
        layers += [nn.Linear(width, next_width), nn.ReLU(), *_build_dropout(dropout)]
        width = next_width
    network = nn.Sequential(*layers, nn.Linear(width, output_count))
    if isinstance(model, CNN):
        network.to(memory_format=torch.channels_last)
    return network


def _build_dropout(rate: float) -> list[nn.Module]:
    return [nn.Dropout(rate)] if rate else []


def compute_outputs(network: nn.Module, x: Tensor, class_count: int) -> Tensor:
    """Run `network` on `x`, and validate the shape of its output.

    Returns:
        [row, class] logits for more than two classes. Otherwise one value per row: the log odds of
        the second class, or the scaled target if `class_count` is 0.
    """
    output = network(x)
    if not isinstance(output, Tensor):
        raise DatasiteError(f"The model returns a {type(output).__name__}. Return one tensor.")
    if class_count <= 2 and output.shape in ((len(x),), (len(x), 1)):
        return output.reshape(-1)
    if class_count and output.shape == (len(x), class_count):
        return output[:, 1] - output[:, 0] if class_count == 2 else output
    requirement = f"{class_count} classes need" if class_count else "a regression needs"
    raise DatasiteError(
        f"The model returns shape {tuple(output.shape)} for {len(x)} rows, but {requirement} "
        f"{(len(x), class_count if class_count > 2 else 1)}. Change its last layer."
    )


def compute_loss(outputs: Tensor, y: Tensor, class_count: int) -> Tensor:
    if class_count > 2:
        return nn.functional.cross_entropy(outputs, y)
    if class_count:
        return nn.functional.binary_cross_entropy_with_logits(outputs, y)
    return nn.functional.mse_loss(outputs, y)


def outputs_to_predictions(outputs: Tensor, class_count: int) -> Tensor:
    """Return [row, class] probabilities, or the scaled target, as float64 on the CPU."""
    outputs = outputs.cpu().double()
    if class_count == 2:
        return torch.stack([-outputs, outputs], dim=1).sigmoid()
    return outputs.softmax(dim=1) if class_count else outputs
