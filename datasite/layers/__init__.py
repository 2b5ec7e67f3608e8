"""PyTorch layers for predictive uncertainty. Plans and researchers' own jobs can import them."""

from datasite.layers.dropout import add_dropout, dropout_on
from datasite.layers.random_features import RandomFeatureHead
from datasite.layers.spectral import cap_spectral_norm
from datasite.layers.variational import Variational, kl_divergence, make_variational

__all__ = [
    "RandomFeatureHead",
    "Variational",
    "add_dropout",
    "cap_spectral_norm",
    "dropout_on",
    "kl_divergence",
    "make_variational",
]
