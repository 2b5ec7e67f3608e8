"""One round of gradient descent at a site.

It is stateless: the same inputs give the same result, even after a restart.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from datasite.layers import kl_divergence
from datasite.models.networks import compute_loss, compute_outputs
from datasite.plans.training.spec import TrainingSpec
from datasite.plans.training.strategies import FedProx

_MIN_BATCH_SIZE = 8
_GRADIENT_BATCH_ROWS = 1024
_GRADIENT_BATCH_IMAGES = 128
_OptimizerGroup = tuple[list[int], Callable[[list[Tensor]], None]]


@dataclass(frozen=True)
class RoundHyperparameters:
    """Per-round values that the coordinator derives from the pooled row count."""

    round: int
    batches: int  # per epoch, unless the spec sets batch_size
    weight_decay: float
    kl_weight: float


def get_trainable_parameters(network: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in network.named_parameters() if p.requires_grad}


def iter_batches(
    spec: TrainingSpec, hyperparameters: RoundHyperparameters, row_count: int, member: int
) -> Iterator[Tensor]:
    """Yield this round's batches of row indices, from an infinite sequence of shuffled epochs."""
    # By default all sites take the same number of steps. Otherwise a large site would count twice:
    # in its aggregation weight, and in the size of its update.
    batch_count = max(1, min(hyperparameters.batches, row_count // _MIN_BATCH_SIZE))
    edges = np.linspace(0, row_count, batch_count + 1).round().astype(int)
    if spec.batch_size:
        edges = np.append(np.arange(0, row_count, spec.batch_size), row_count)
        if spec.batch_size > 1 and len(edges) > 2 and edges[-1] - edges[-2] == 1:
            edges = np.delete(edges, -2)  # batch normalisation cannot work on one row
        batch_count = len(edges) - 1
    first_step = int((hyperparameters.round - 1) * spec.epochs * batch_count + 1e-6)
    end_step = int(hyperparameters.round * spec.epochs * batch_count + 1e-6)
    for step in range(first_step, max(end_step, first_step + 1)):
        epoch, batch_index = divmod(step, batch_count)
        if step == first_step or not batch_index:
            rng = np.random.default_rng([spec.seed, member, epoch])
            order = torch.from_numpy(rng.permutation(row_count))
        yield order[edges[batch_index] : edges[batch_index + 1]]


def train_local_steps(
    network: nn.Module,
    x: Tensor,
    y: Tensor,
    spec: TrainingSpec,
    hyperparameters: RoundHyperparameters,
    member: int = 0,
    correction: Mapping[nn.Parameter, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Train in place. Return the outputs and row indices of the last batches, up to an epoch."""
    parameters = list(get_trainable_parameters(network).values())
    device, class_count = parameters[0].device, len(spec.model_spec.classes)
    batches = list(iter_batches(spec, hyperparameters, len(x), member))
    first_reported_step = len(batches) - math.ceil(len(batches) / max(1, spec.epochs))
    reported_outputs = []

    def iter_gradients() -> Iterator[list[Tensor]]:
        for step, batch in enumerate(batches):
            outputs = compute_outputs(network, x.index_select(0, batch).to(device), class_count)
            loss = compute_loss(outputs, y.index_select(0, batch).to(device), class_count)
            if hyperparameters.kl_weight:
                loss = loss + hyperparameters.kl_weight * kl_divergence(network)
            if step >= first_reported_step:
                reported_outputs.append(outputs.detach())
            yield list(_compute_gradients(loss, parameters))

    network.train()
    learning_rate = spec.learning_rate * spec.get_schedule_factor(hyperparameters.round)
    weight_decay = hyperparameters.weight_decay
    apply_gradients(parameters, iter_gradients(), spec, learning_rate, weight_decay, correction)
    return torch.cat(reported_outputs), torch.cat(batches[first_reported_step:])


def apply_gradients(
    parameters: list[nn.Parameter],
    batch_gradients: Iterable[list[Tensor]],
    spec: TrainingSpec,
    learning_rate: float,
    weight_decay: float,
    correction: Mapping[nn.Parameter, Tensor] | None = None,
) -> None:
    """Take one optimizer step for each item of `batch_gradients`, with or without privacy.

    Each gradient first gets FedProx's proximal term, and SCAFFOLD's `correction`.
    """
    optimizers = _build_optimizers(parameters, spec, learning_rate, weight_decay)
    mu = spec.strategy.mu if isinstance(spec.strategy, FedProx) else 0
    initial_values = [parameter.detach().clone() for parameter in parameters] if mu else []
    for gradients in batch_gradients:
        for index, parameter in enumerate(parameters):
            gradient = gradients[index]
            if mu:
                gradient = gradient + mu * (parameter.detach() - initial_values[index])
            if correction:
                gradient = gradient + correction[parameter]
            if gradient.stride() != parameter.stride():  # a fused step pairs them by address
                gradient = torch.empty_like(parameter).copy_(gradient)
            gradients[index] = gradient
        with torch.no_grad():
            for group, optimize in optimizers:
                optimize([gradients[index] for index in group])


def compute_mean_gradient(
    network: nn.Module, x: Tensor, y: Tensor, spec: TrainingSpec
) -> list[Tensor]:
    """Return the gradient of the mean loss, leaving the network's buffers unchanged.

    On a large site it is estimated from as many rows as a round trains on.
    """
    parameters = list(get_trainable_parameters(network).values())
    class_count = len(spec.model_spec.classes)
    device, saved_buffers = parameters[0].device, [buffer.clone() for buffer in network.buffers()]
    total = [torch.zeros_like(parameter) for parameter in parameters]
    indices = torch.randperm(len(x))[: max(_GRADIENT_BATCH_ROWS, int(spec.epochs * len(x)))]
    batch_size = _GRADIENT_BATCH_IMAGES if x.ndim > 2 else _GRADIENT_BATCH_ROWS
    network.train()
    for batch in indices.tensor_split(math.ceil(len(indices) / batch_size)) if len(indices) else ():
        outputs = compute_outputs(network, x[batch].to(device), class_count)
        loss = compute_loss(outputs, y[batch].to(device), class_count) * (len(batch) / len(indices))
        for accumulator, gradient in zip(total, _compute_gradients(loss, parameters), strict=True):
            accumulator += gradient
    for buffer, saved in zip(network.buffers(), saved_buffers, strict=True):
        buffer.copy_(saved)
    return total


def _compute_gradients(loss: Tensor, parameters: list[nn.Parameter]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)


def _build_optimizers(
    parameters: list[nn.Parameter], spec: TrainingSpec, learning_rate: float, weight_decay: float
) -> list[_OptimizerGroup]:
    """Return groups of parameter indices, each with a step function that takes their gradients.

    These are torch's functional optimizers: the classes spend a second importing the compiler.
    """
    groups: list[_OptimizerGroup] = []
    build_step = _build_sgd_step if spec.optimizer == "sgd" else _build_adam_step
    # Biases and the scales of normalisations do not decay.
    for decays, decay in ((True, weight_decay), (False, 0.0)):
        if group := [index for index, p in enumerate(parameters) if (p.ndim > 1) == decays]:
            group_parameters: list[Tensor] = [parameters[index] for index in group]
            options = {"lr": learning_rate, "weight_decay": decay, "maximize": False}
            groups.append((group, partial(build_step(group_parameters), **options)))
    return groups


def _build_sgd_step(parameters: list[Tensor]) -> Callable[..., None]:
    buffers: list[Tensor | None] = [None] * len(parameters)
    return partial(
        sgd, parameters, momentum_buffer_list=buffers, momentum=0, dampening=0, nesterov=False
    )


def _build_adam_step(parameters: list[Tensor]) -> Callable[..., None]:
    return partial(
        adam,
        parameters,
        exp_avgs=[torch.zeros_like(p) for p in parameters],
        exp_avg_sqs=[torch.zeros_like(p) for p in parameters],
        max_exp_avg_sqs=[],
        state_steps=[p.new_zeros((), dtype=torch.float32) for p in parameters],
        fused=True,
        amsgrad=False,
        beta1=0.9,
        beta2=0.999,
        eps=1e-8,
    )
