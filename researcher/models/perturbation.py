"""Adversarial perturbation of rows, by projected gradient descent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from datasite.features.encoding import FeatureEncoder
from datasite.features.variables import iter_slot_slices
from datasite.models import prediction
from datasite_crypto import Array
from researcher.errors import StudyError, public_api
from researcher.models.model import Model

_TOTAL_STEP_SIZE = 1.5  # the sum of all step sizes, in multiples of epsilon
_IMAGE_BATCH_SIZE, _ROW_BATCH_SIZE = 16, 256  # autograd keeps every sample's activations


@public_api
def perturb(
    model: Model, data: Any, epsilon: float, *, steps: int = 10, samples: int | None = None
) -> Any:
    """Return a copy of `data`, perturbed by projected gradient descent on the mean prediction.

    Args:
        model: The model whose error is maximised.
        data: A DataFrame or a dict of arrays, with the model's features and target.
        epsilon: The maximum change of a value. For an image it is in pixel units, and pixels stay
            within the range of `data`. For a table it is in standard deviations, and categories,
            dates and missing values are unchanged.
        steps: The number of gradient steps.
        samples: Monte Carlo samples per step. Fewer than the model's default is faster.

    Raises:
        StudyError: `epsilon` is negative, `steps` is below 1, or a row has no valid target.
    """
    if not (epsilon >= 0 and steps >= 1):
        raise StudyError("epsilon must be at least 0, and steps at least 1.")
    features, encoder, x = model.model_spec.features, model.create_encoder(data), model.encode(data)
    targets = torch.from_numpy(encode_targets(model, data))
    limits = _compute_limits(model, encoder, x, epsilon)
    batch_deltas = []
    batch_size = _IMAGE_BATCH_SIZE if x.ndim > 2 else _ROW_BATCH_SIZE
    for indices in torch.split(torch.arange(len(x)), batch_size):
        batch_limits = [part[indices] for part in limits]
        delta = _maximize_loss(model, x[indices], targets[indices], batch_limits, steps, samples)
        batch_deltas.append(delta)
    deltas = torch.cat(batch_deltas).double().numpy()
    perturbed = data.copy() if isinstance(data, pd.DataFrame) else dict(data)
    for feature, slots in iter_slot_slices(features):
        value_slots = slice(slots.start, slots.stop - feature.has_missing_indicator)
        factor = model.scaling[1, value_slots].reshape(-1, *[1] * (x.ndim - 2))
        shift = deltas[:, value_slots] / np.where(factor, factor, np.inf)
        shift = np.moveaxis(shift, 1, -1) if feature.channels_last else shift
        if feature.kind == "number":
            values = encoder[feature]
            perturbed[encoder.names[feature]] = values + shift.reshape(values.shape)
    return perturbed


def select_labelled_rows(model: Model, data: Any) -> Any:
    """Return the rows that have a target."""
    has_target = ~_create_target_encoder(model, data).get_missing_mask(model.model_spec.target)
    if isinstance(data, pd.DataFrame):
        return data[has_target]
    names = FeatureEncoder(data, model.model_spec.variables).names.values()
    return {name: np.asarray(data[name])[has_target] for name in names}


def _create_target_encoder(model: Model, data: Any) -> FeatureEncoder:
    target = model.model_spec.target
    if not isinstance(data, pd.DataFrame | Mapping):
        raise StudyError(f"Pass a DataFrame or a dict of arrays, with {target.name!r} among them.")
    return FeatureEncoder(data, [target])


def encode_targets(model: Model, data: Any) -> Array:
    """Return each row's class index, or its scaled target value."""
    target, encoder = model.model_spec.target, _create_target_encoder(model, data)
    has_unknown_class = model.classes and (encoder[target] == len(model.classes)).any()
    if not encoder.row_count or encoder.get_missing_mask(target).any() or has_unknown_class:
        raise StudyError(f"Each row needs a {target.name!r} that the model knows. Drop the others.")
    if model.classes:
        return encoder[target].astype(np.int64)
    return np.asarray((encoder[target] - model.scaling[0, -1]) * model.scaling[1, -1])


def _compute_limits(
    model: Model, encoder: FeatureEncoder, x: torch.Tensor, epsilon: float
) -> list[torch.Tensor]:
    """Return each input's perturbation radius, lower limit and upper limit."""
    features = model.model_spec.features
    if features[0].is_image:
        channel_scaling = torch.from_numpy(model.scaling[:, : x.shape[1]])
        centre, factor = channel_scaling.reshape(2, -1, *[1] * (x.ndim - 2))
        pixels = encoder[features[0]]
        low, high = ((float(reduce(pixels)) - centre) * factor for reduce in (np.nanmin, np.nanmax))
        radius = (epsilon * factor).float().expand_as(x)
        lower = torch.maximum(-radius, low.float() - x)
        upper = torch.minimum(radius, high.float() - x)
        return [radius, lower, upper]
    radius = torch.zeros_like(x)
    slot_values = encoder.iter_slots(features, np.arange(len(x)))
    for feature, (slots, values) in zip(features, slot_values, strict=True):
        is_present, varies = ~np.isnan(values[..., 0]), model.scaling[1, slots] > 0
        is_perturbable = is_present & varies & (feature.kind == "number")
        is_perturbable[:, feature.slot_count - feature.has_missing_indicator :] = False
        radius[:, slots] = epsilon * torch.from_numpy(is_perturbable)
    return [radius, -radius, radius]


def _maximize_loss(
    model: Model,
    x: torch.Tensor,
    targets: torch.Tensor,
    limits: list[torch.Tensor],
    steps: int,
    samples: int | None,
) -> torch.Tensor:
    radius, lower, upper = limits
    network, spec, delta = model.network, model.model_spec, torch.zeros_like(x)
    for _ in range(steps):
        delta.requires_grad_()
        mean = prediction.predict_batch(network, spec, x + delta, model.noise, samples).mean
        if model.classes:  # the log odds of an error, which do not saturate at high confidence
            one_hot = torch.nn.functional.one_hot(targets, len(model.classes))
            probabilities = [(mean * mask).sum(1) + 1e-300 for mask in (1 - one_hot, one_hot)]
            loss = probabilities[0].log() - probabilities[1].log()
        else:
            loss = (mean - targets).square()
        [gradient] = torch.autograd.grad(loss.sum(), delta)
        step = _TOTAL_STEP_SIZE / steps * radius * gradient.sign()
        delta = (delta.detach() + step).clamp(lower, upper)
    return delta
