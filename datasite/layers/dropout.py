"""Monte Carlo dropout: dropout that stays active at prediction time."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from datasite.core.errors import DatasiteError
from datasite.layers.inspection import list_layers_in_call_order

_DROPOUT_TYPES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def add_dropout(module: nn.Module, rate: float = 0.1, example: Tensor | None = None) -> nn.Module:
    """Add dropout in place after each linear and convolution layer except the last.

    A module that already has dropout is unchanged. A module with one layer gets input dropout.

    Args:
        module: The model to modify.
        rate: Probability of zeroing each element.
        example: An input batch, used to find the last layer called. Without it, layers are taken in
            declaration order.

    Returns:
        `module`.

    Raises:
        DatasiteError: `module` has no dropout and no linear or convolution layer.
    """
    if not any(isinstance(layer, _DROPOUT_TYPES) and layer.p for layer in module.modules()):
        if not (layers := list_layers_in_call_order(module, example)):
            raise DatasiteError(
                "The model has no linear or convolution layer. Add nn.Dropout to it."
            )
        for layer in layers[:-1]:
            layer.dropout = nn.Dropout(rate)
            layer.register_forward_hook(lambda layer, _, output: layer.dropout(output))
        if len(layers) == 1:  # with no hidden layer, apply dropout to the inputs
            layers[0].dropout = nn.Dropout(rate)
            layers[0].register_forward_pre_hook(lambda layer, inputs: layer.dropout(*inputs))
    return module


@contextlib.contextmanager
def dropout_on(module: nn.Module) -> Iterator[None]:
    """Enable dropout within a `with` block, with one mask for all rows of a batch.

    Args:
        module: A model in eval mode. Its other layers are unaffected.
    """
    with contextlib.ExitStack() as hooks:
        for submodule in module.modules():
            if isinstance(submodule, _DROPOUT_TYPES):
                hooks.enter_context(submodule.register_forward_hook(_apply_shared_mask))
        yield


def _apply_shared_mask(layer: nn.Module, _: object, output: Tensor) -> Tensor:
    layer.train()
    try:
        mask: Tensor = layer.forward(output.new_ones(1, *output.shape[1:]))
    finally:
        layer.eval()
    return torch.mul(output, mask)
