"""Defaults of private `Training`. Noise grows with the weight and step counts, so both are small.

`signal_to_noise` comes from the published row counts. Nothing here reads a private count.
"""

from typing import Any

import numpy as np

from datasite.models.spec import CNN, MLP, Architecture, Linear, ModelSpec
from datasite.plans.training.strategies import FedAvgM
from datasite.privacy.spec import Privacy
from researcher.plans.schema import FederatedSchema

_MIN_SIGNAL_PER_INPUT = 200  # below this, hidden layers mostly fit noise
_BATCH_SIZES = {False: 16_384, True: 2048}  # over all sites, by whether the input is an image


def choose_model(model_spec: ModelSpec, signal_to_noise: float) -> Architecture:
    shape = model_spec.input_shape
    if len(shape) == 3:
        return CNN(channels=(8, 16), hidden=())
    return MLP((32,), 0.0) if signal_to_noise > _MIN_SIGNAL_PER_INPUT * np.prod(shape) else Linear()


def choose_options(
    model_spec: ModelSpec, signal_to_noise: float, privacy: Privacy
) -> dict[str, Any]:
    is_image, is_linear = model_spec.features[0].is_image, isinstance(model_spec.model, Linear)
    if is_image:
        rate = np.clip(signal_to_noise / 30_000, 0.1, 2)
    else:
        rate = np.clip(signal_to_noise / 4000, 0.05, 1)
    return {
        "rounds": 40 if is_linear and not is_image else 150,
        "optimizer": "sgd",
        "learning_rate": float(f"{rate / privacy.clip:.2g}"),
        "strategy": FedAvgM(momentum=0.8),
    }


def choose_sample_rate(
    schema: FederatedSchema, model_spec: ModelSpec, batch_size: int | None
) -> float:
    """Return the sampling rate at which a site of average size has batches of `batch_size`."""
    is_image = model_spec.features[0].is_image
    pooled_size = batch_size * schema.site_count if batch_size else _BATCH_SIZES[is_image]
    return float(f"{np.clip(pooled_size / max(schema.row_count, 1), 1e-6, 1):.2g}")


def choose_bin_count(signal_to_noise: float) -> int:
    """Return the number of bins in a ROC curve. Each bin adds noise."""
    return int(np.clip(signal_to_noise**0.4, 4, 256))
