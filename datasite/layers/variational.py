"""Mean-field variational layers: each weight is an independent Gaussian."""

import math
from collections.abc import Collection

import torch
from torch import Tensor, nn

from datasite.layers.inspection import LinearOrConv, find_convertible_layers, replace_layer


class Variational(nn.Module):
    """A wrapper that gives each weight of a layer an independent Gaussian posterior.

    It samples outputs instead of weights (local reparameterization). In training mode each row has
    its own noise. In eval mode all rows share it, so a row's output does not depend on its batch.

    Args:
        layer: A linear or convolution layer. Its weights become the posterior means.
        prior: Standard deviation of the zero-mean prior. None means sqrt(2 / fan_in).
        start: Initial posterior standard deviation.
    """

    def __init__(self, layer: LinearOrConv, prior: float | None, start: float) -> None:
        super().__init__()
        self.mean = layer
        self.prior = prior or math.sqrt(2 / layer.weight[0].numel())
        self.log_std = nn.ParameterDict(
            {name: torch.full_like(p, math.log(start)) for name, p in layer.named_parameters()}
        )

    def forward(self, x: Tensor) -> Tensor:
        variances = {name: (2 * log_std).exp() for name, log_std in self.log_std.items()}
        mean: Tensor = self.mean(x)
        variance: Tensor = torch.func.functional_call(self.mean, variances, x * x)
        if "bias" not in variances:  # the gradient of sqrt is infinite at 0
            variance = variance + 1e-16
        noise = mean.new_empty(mean.shape if self.training else (1, *mean.shape[1:]))
        if self.training and noise.ndim == 4 and not mean.is_contiguous():
            # Sample into a contiguous view, which is faster, and keep the channels-last layout.
            noise = noise.view(len(mean), *mean.shape[2:], -1).normal_().movedim(-1, 1)
        else:
            noise.normal_()
        return torch.addcmul(mean, variance.sqrt(), noise)

    def kl(self) -> Tensor:
        """Return KL(posterior || prior), summed over this layer's parameters."""
        total = self.mean.weight.new_zeros(())
        for name, mean in self.mean.named_parameters():
            log_ratio = self.log_std[name] - math.log(self.prior)
            divergences = ((2 * log_ratio).exp() + (mean / self.prior).square() - 1) / 2 - log_ratio
            total = total + divergences.sum()
        return total


def make_variational(
    module: nn.Module, prior: float | None = 1.0, start: float = 0.02, keep: Collection[str] = ()
) -> nn.Module:
    """Wrap every linear and convolution layer in `Variational`, in place.

    Args:
        module: The model to modify.
        prior: Standard deviation of the zero-mean prior. None means sqrt(2 / fan_in) per layer.
        start: Initial posterior standard deviation.
        keep: Names of submodules to leave unchanged.

    Returns:
        `module`, or its wrapper if `module` is itself a linear or convolution layer.

    Raises:
        DatasiteError: A name in `keep` does not exist, or a layer outside `keep` has tied weights
            or an unsupported type.
    """
    for layer in find_convertible_layers(module, keep, "made variational").values():
        module = replace_layer(module, layer, Variational(layer, prior, start))
    return module


def kl_divergence(module: nn.Module) -> Tensor:
    """Compute KL(posterior || prior), summed over all `Variational` layers.

    Args:
        module: A model returned by `make_variational`.

    Returns:
        A scalar tensor. In a mean loss, divide it by the total row count of all sites.
    """
    divergences = (layer.kl() for layer in module.modules() if isinstance(layer, Variational))
    return sum(divergences, torch.tensor(0.0))
