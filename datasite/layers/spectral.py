"""An upper bound on a layer's spectral norm. Weights below the bound are unchanged."""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from datasite.layers.inspection import find_convertible_layers


class SpectralCap(nn.Module):
    """A parametrization that rescales a weight to a spectral norm of at most `cap`.

    The power iteration vector is not in the `state_dict`, so it is never sent or averaged.
    """

    def __init__(self, cap: float) -> None:
        super().__init__()
        self.cap = cap
        self._direction: Tensor | None = None
        self._exact_cache: tuple[Tensor, Tensor] | None = None
        self.register_load_state_dict_post_hook(
            lambda module, _: setattr(module, "_direction", None)
        )  # type: ignore[no-untyped-call]

    def forward(self, weight: Tensor) -> Tensor:
        matrix = weight.flatten(1)
        matrix = matrix.T if len(matrix) > matrix.shape[1] else matrix
        with torch.no_grad():
            previous = self._direction
            if self.training and previous is not None and previous.device == matrix.device:
                direction = nn.functional.normalize(matrix @ (previous @ matrix), dim=0)
            else:  # solve exactly for the first iteration and in eval mode
                direction = self._compute_exact_direction(matrix)
            self._direction = direction if self.training else None
        norm: Tensor = torch.linalg.vector_norm(direction @ matrix)
        return weight * (self.cap / norm.clamp(min=self.cap))

    def _compute_exact_direction(self, matrix: Tensor) -> Tensor:
        """Return the top left singular vector. It takes cubic time, so cache it per `matrix`."""
        if not (self._exact_cache and torch.equal(self._exact_cache[0], matrix.cpu())):
            gram = (matrix @ matrix.T).nan_to_num().cpu().double()
            direction = torch.linalg.eigh(gram).eigenvectors[:, -1]
            self._exact_cache = matrix.cpu().clone(), direction.clone()
        return self._exact_cache[1].to(matrix)


def cap_spectral_norm(module: nn.Module, cap: float = 0.9, keep: Collection[str] = ()) -> nn.Module:
    """Bound the spectral norm of every linear and convolution layer, in place.

    A convolution kernel is flattened to a matrix with one row per output channel.

    Args:
        module: The model to modify.
        cap: Maximum spectral norm of each weight matrix.
        keep: Names of submodules to leave unchanged.

    Returns:
        `module`.

    Raises:
        DatasiteError: A name in `keep` does not exist, or a layer outside `keep` has tied weights
            or an unsupported type.
    """
    for layer in find_convertible_layers(module, keep, "capped").values():
        parametrize.register_parametrization(layer, "weight", SpectralCap(cap), unsafe=True)
    return module
