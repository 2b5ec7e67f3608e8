"""Predictive distributions: a network's predictions and their uncertainty, for any method.

Uncertainty is entropy in nats for classification, and variance for regression. The total is the sum
of an aleatoric part (noise in the data) and an epistemic part (uncertainty in the model). A row's
result depends on that row alone, and memory use is independent of the sample count.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from datasite.models.networks import compute_outputs, outputs_to_predictions
from datasite.models.spec import ModelSpec

# Input values per batch. Images get fewer, since convolutions have many activations per input.
_TABLE_BATCH_VALUES = 1 << 19
_IMAGE_BATCH_VALUES = 1 << 16
_MAX_BATCH_ROWS = 2048


@dataclass(frozen=True)
class PredictiveDistribution:
    """Float64 tensors on the CPU. A regression's values are in units of the scaled target."""

    mean: Tensor  # [row, class] probabilities, or a number for each row
    aleatoric: Tensor
    epistemic: Tensor
    variance: Tensor  # of SNGP's outputs; otherwise 0


def compute_entropy(probabilities: Tensor) -> Tensor:
    return torch.as_tensor(torch.special.entr(probabilities).sum(dim=-1))


def pool_samples(samples: Iterable[Tensor], noise: float) -> PredictiveDistribution:
    """Aggregate sampled predictions in one pass, by Welford's algorithm."""
    count, mean, dispersion = 0, torch.tensor(0.0), torch.tensor(0.0)
    for count, sample in enumerate(samples, 1):
        delta = sample - mean
        mean = mean + delta / count
        increment = compute_entropy(sample) if sample.ndim > 1 else delta * (sample - mean)
        dispersion = dispersion + increment
    dispersion = dispersion / count
    if mean.ndim == 1:
        aleatoric = torch.full_like(mean, noise)
        return PredictiveDistribution(mean, aleatoric, dispersion, 0 * dispersion)
    total = compute_entropy(mean)
    aleatoric = torch.minimum(dispersion, total)  # only rounding can exceed `total`
    return PredictiveDistribution(mean, aleatoric, total - aleatoric, 0 * total)


def split_batches(x: Tensor) -> tuple[Tensor, ...]:
    max_values = _IMAGE_BATCH_VALUES if x.ndim > 2 else _TABLE_BATCH_VALUES
    return torch.split(x, max(16, min(_MAX_BATCH_ROWS, max_values // math.prod(x.shape[1:]))))


def predict_distribution(
    network: nn.Module, spec: ModelSpec, x: Tensor, noise: float, sample_limit: int | None = None
) -> PredictiveDistribution:
    """Predict in batches on the network's device. `noise` is a regression's noise variance."""
    if not len(x):
        shape = (0, len(spec.classes)) if spec.classes else (0,)
        return pool_samples([torch.empty(shape, dtype=torch.float64)], noise)
    with torch.no_grad(), parametrize.cached():
        parts = [predict_batch(network, spec, b, noise, sample_limit) for b in split_batches(x)]
    return concatenate_distributions(parts)


def concatenate_distributions(parts: list[PredictiveDistribution]) -> PredictiveDistribution:
    names = [field.name for field in fields(PredictiveDistribution)]
    return PredictiveDistribution(*(torch.cat([getattr(p, name) for p in parts]) for name in names))


def predict_batch(
    network: nn.Module, spec: ModelSpec, x: Tensor, noise: float, sample_limit: int | None = None
) -> PredictiveDistribution:
    """Return the predictive distribution of one batch, differentiable with respect to `x`."""
    x, class_count = x.to(next(network.eval().parameters()).device), len(spec.classes)
    return spec.uncertainty.predict_batch(network, x, class_count, noise, sample_limit)


def iter_seeded_samples(
    network: nn.Module, x: Tensor, class_count: int, sample_count: int, member: int
) -> Iterator[Tensor]:
    """Yield `sample_count` predictions. Each ensemble `member` uses distinct seeds."""
    for sample in range(sample_count):
        with use_seed(member * sample_count + sample, x.device):
            outputs = compute_outputs(network, x, class_count)
        yield outputs_to_predictions(outputs, class_count)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device` only. `torch.manual_seed` spends 1 ms on other backends."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def use_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the RNGs with `seed` inside the context, and restore their states on exit."""
    accelerators = [device] * (device.type != "cpu")
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        seed_generators(seed, device)
        yield
