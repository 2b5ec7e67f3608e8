"""Finds and replaces a module's linear and convolution layers."""

import contextlib
from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor, nn

from datasite.core.errors import DatasiteError
from datasite.core.text import format_list

type LinearOrConv = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
_LAYER_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMALIZATION_TYPES = (nn.LayerNorm, nn.RMSNorm)  # other normalization layers have 1-D weights


def find_convertible_layers(
    module: nn.Module, keep: Collection[str], operation: str
) -> dict[str, LinearOrConv]:
    """Return the linear and convolution layers by name, except those in `keep`.

    Raise DatasiteError if a layer outside `keep` has tied weights or is another type with a weight
    matrix. `operation`, such as "capped", is used in the message.
    """
    layers = dict(module.named_modules())
    if unknown := [name for name in keep if name not in layers]:
        raise DatasiteError(f"keep names {format_list(unknown)}, which the model does not have.")
    use_counts = Counter(p for layer in layers.values() for p in layer.parameters(recurse=False))
    convertible: dict[str, LinearOrConv] = {}
    unsupported: dict[str, str] = {}
    for name, layer in layers.items():
        if any(name == prefix or name.startswith(f"{prefix}.") for prefix in (*keep, *unsupported)):
            continue
        parameters = list(layer.parameters(recurse=False))
        if isinstance(layer, _LAYER_TYPES):
            if type(layer) not in _LAYER_TYPES:
                unsupported[name] = type(layer).__name__
            elif all(use_counts[p] == 1 for p in parameters):
                convertible[name] = layer
            else:
                unsupported[name] = "tied weights"
        elif any(p.ndim > 1 for p in parameters) and not isinstance(layer, _NORMALIZATION_TYPES):
            unsupported[name] = type(layer).__name__
    if unsupported:
        details = format_list(
            f"{name or 'the model itself'} ({reason})" for name, reason in unsupported.items()
        )
        raise DatasiteError(
            f"Only linear and convolution layers can be {operation}, and not {details}. "
            f"To leave those unchanged, pass keep={list(unsupported)}."
        )
    return convertible


def list_layers_in_call_order(module: nn.Module, example: Tensor | None) -> list[nn.Module]:
    """Return the linear and convolution layers, in declaration order if `example` is None."""
    layers: list[nn.Module] = [m for m in module.modules() if isinstance(m, _LAYER_TYPES)]
    if example is None:
        return layers
    called: list[nn.Module] = []
    was_training = module.training
    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda m, _: called.append(m)))
        module.eval()(example)
    module.train(was_training)
    return list(dict.fromkeys(reversed(called)))[::-1]


def replace_layer(module: nn.Module, old: nn.Module, new: nn.Module) -> nn.Module:
    """Replace each occurrence of `old` with `new`. Return `module`, or `new` if it is `old`."""
    for name, layer in list(module.named_modules(remove_duplicate=False)):
        if layer is old and name:
            module.set_submodule(name, new)
    return new if module is old else module
