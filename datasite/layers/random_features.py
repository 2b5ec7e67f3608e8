"""A Gaussian process output layer, approximated by random Fourier features."""

import math

import torch
from torch import Tensor, nn


class RandomFeatureHead(nn.Module):
    """A linear map of random Fourier features that approximates a Gaussian process.

    The kernel is amplitude² exp(-distance² / (2 length_scale²)), and each weight has the prior N(0,
    1). The random features are buffers, so a `state_dict` gives every site the same ones. After the
    last round, sum `precision` over all sites and pass the total to `fit`.

    Args:
        inputs: Number of input features.
        outputs: Number of outputs.
        features: Number of random Fourier features.
        length_scale: Length scale of the kernel.
        amplitude: Prior standard deviation of each output.
    """

    frequencies: Tensor
    phases: Tensor
    whitener: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        features: int = 1024,
        length_scale: float = 1.0,
        amplitude: float = 1.0,
    ) -> None:
        super().__init__()
        self._feature_scale = amplitude * math.sqrt(2 / features)
        self.register_buffer("frequencies", torch.randn(inputs, features) / length_scale)
        self.register_buffer("phases", 2 * math.pi * torch.rand(features))
        self.register_buffer("whitener", torch.eye(features))
        self.weight = nn.Parameter(torch.zeros(outputs, features))

    def features(self, hidden: Tensor) -> Tensor:
        """Return the random Fourier features of `hidden`, shape (rows, features)."""
        return self._feature_scale * torch.addmm(self.phases, hidden, self.frequencies).cos()

    def forward(self, hidden: Tensor) -> Tensor:
        """Return the predictive mean for `hidden`, shape (rows, outputs)."""
        return self.features(hidden) @ self.weight.T

    def precision(self, hidden: Tensor, curvature: Tensor | float = 1.0) -> Tensor:
        """Compute these rows' term of the posterior precision matrix.

        Args:
            hidden: Inputs of shape (rows, inputs).
            curvature: Second derivative of the loss, as a scalar or per row: p (1 - p) for
                classification, or 1 / noise variance for regression.

        Returns:
            A float64 CPU tensor of shape (features, features).
        """
        features = self.features(hidden).detach().cpu().double()
        return (features.T * torch.as_tensor(curvature).cpu()) @ features

    def fit(self, precision: Tensor, ridge: float = 1.0) -> None:
        """Set the posterior covariance that `variance` uses.

        Args:
            precision: Sum of `precision(hidden)` over all sites.
            ridge: Prior precision, added once to the diagonal.
        """
        identity = torch.eye(len(precision), dtype=torch.float64)
        cholesky_factor = torch.linalg.cholesky(precision.double() + ridge * identity)
        self.whitener.copy_(torch.linalg.solve_triangular(cholesky_factor, identity, upper=False))

    def variance(self, hidden: Tensor) -> Tensor:
        """Compute the posterior variance of the outputs, or the prior variance before `fit`.

        Args:
            hidden: Inputs of shape (rows, inputs).

        Returns:
            A tensor of shape (rows,). All outputs of a row have the same variance.
        """
        return (self.features(hidden) @ self.whitener.T).square().sum(dim=1)
