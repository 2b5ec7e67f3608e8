"""Per-person gradient clipping for DP-SGD. Opacus computes the per-row gradients."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from datasite.models import networks
from datasite.privacy import noise
from datasite.privacy.opacus_imports import GradSampleModule
from datasite.privacy.people import PersonIndex
from datasite_crypto import Array

_VALUES_PER_CHUNK = 1 << 21
_CLIP_MARGIN = 0.9999  # so that float32 rounding cannot push a gradient's norm above `clip`


class GradientClipper:
    """Sums the per-person gradients of `network`, each clipped to L2 norm `clip`."""

    def __init__(self, network: nn.Module, class_count: int, clip: float) -> None:
        self._network, self._class_count, self._clip = network.train(), class_count, clip
        self._parameters = list(network.parameters())
        self._parameter_count = sum(parameter.numel() for parameter in self._parameters)
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):  # Opacus mishandles channels-last inputs
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
            if isinstance(layer, nn.Dropout):
                layer.eval().register_forward_hook(_apply_secure_dropout)
        self._grad_sample_module = GradSampleModule(network, loss_reduction="sum")

    def sum_clipped_gradients(
        self, x: Tensor, y: Tensor, people: PersonIndex, is_sampled: Array
    ) -> Array:
        """Sum over the people in mask `is_sampled`, averaging each person's rows first."""
        values_per_row = max(self._parameter_count, 16 * math.prod(x.shape[1:]))
        chunk_size = max(1, _VALUES_PER_CHUNK // values_per_row)
        indices = np.flatnonzero(is_sampled[people.person_indices])
        total = torch.zeros(self._parameter_count, dtype=torch.float64)
        partial_gradient = None  # of a person whose rows continue in the next chunk
        for start in range(0, len(indices), chunk_size):
            chunk = torch.from_numpy(indices[start : start + chunk_size])
            gradients = self._compute_row_gradients(x[chunk], y[chunk])
            if people.person_count < len(people.person_indices):
                chunk_people, inverse = np.unique(people.person_indices[chunk], return_inverse=True)
                gradients *= gradients.new_tensor(people.weights[chunk, None])
                index = torch.as_tensor(inverse, device=gradients.device)
                person_sums = gradients.new_zeros(len(chunk_people), self._parameter_count)
                gradients = person_sums.index_add_(0, index, gradients)
                if partial_gradient is not None:
                    gradients[0] += partial_gradient
                next_row = indices[start + chunk_size : start + chunk_size + 1]
                partial_gradient = None
                if chunk_people[-1] in people.person_indices[next_row]:
                    gradients, partial_gradient = gradients[:-1], gradients[-1]
            total += self._clip_and_sum(gradients).cpu()
        return total.numpy()

    def _compute_row_gradients(self, x: Tensor, y: Tensor) -> Tensor:
        device, class_count = self._parameters[0].device, self._class_count
        x, y = x.to(device), y.to(device)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook")  # the inputs need no gradient
            for member in networks.get_members(self._network):
                outputs = networks.compute_outputs(member, x, class_count)
                loss = networks.compute_loss(outputs, y, class_count)
                torch.autograd.backward(loss * len(x))
        gradients = torch.cat([vars(p)["grad_sample"].flatten(1) for p in self._parameters], dim=1)
        self._grad_sample_module.zero_grad(set_to_none=True)
        return gradients

    def _clip_and_sum(self, gradients: Tensor) -> Tensor:
        """A non-finite gradient counts as zero, since a failed round would reveal its person."""
        norms = gradients.square().sum(dim=1).sqrt()
        if (is_non_finite := ~norms.isfinite()).any():
            gradients[is_non_finite], norms[is_non_finite] = 0, 0
        return gradients.mul_((_CLIP_MARGIN * self._clip / norms).clamp(max=1)[:, None]).sum(dim=0)


def _apply_secure_dropout(layer: nn.Dropout, _: object, output: Tensor) -> Tensor:
    """Mask with OS randomness. With torch's RNG, removing one person would shift all masks."""
    return output * output.new_tensor((noise.draw_uniform(output.shape) >= layer.p) / (1 - layer.p))
