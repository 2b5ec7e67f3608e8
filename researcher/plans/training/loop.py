"""The training loop. Its progress is in the run's state, which is checkpointed every round."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from datasite.models.networks import Parameters
from datasite.plans.training.spec import TrainingSpec
from datasite.plans.training.strategies import FedAdam, FedAvgM, Scaffold
from datasite_crypto import Array
from datasite_proto.v1.request_pb2 import Failure
from researcher.errors import JobFailedError, StudyError
from researcher.models.model import Model, resolve_custom_class
from researcher.plans.run import PlanRun, Total
from researcher.plans.training import initial_weights
from researcher.plans.training.history import History


class Diverged(StudyError):
    """Raised when the training loss explodes or a site's values are no longer finite.

    Attributes:
        model: The last model before the divergence.
    """

    def __init__(self, message: str, model: Model) -> None:
        super().__init__(message)
        self.model = model


_PRIOR_PRECISION = {False: 3.0, True: 1.0}  # of the weights, by whether the input is an image
_INITIAL_NOISE_VARIANCE = 0.1
_BETAS, _EPSILON = (0.9, 0.99), 1e-3  # as in Reddi et al., "Adaptive Federated Optimization"
_MAX_LOSS_RATIO = 50  # divergence threshold, relative to the untrained model's loss


def count_batches(rows: float, site_count: int, is_image: bool) -> int:
    """Return the batches per epoch. The batch size grows with `rows`, to keep large sites fast."""
    size = 32 if is_image else np.clip(math.sqrt(rows), 16, 256)
    return max(1, round(rows / site_count / size))


def build_hyperparameters(
    spec: TrainingSpec, round_number: int, rows: int, site_count: int, noise: float
) -> dict[str, Array]:
    """Return a round's hyperparameters.

    Both priors are divided by the total row count, or they would count once per site.
    """
    model_spec, is_image = spec.model_spec, spec.model_spec.features[0].is_image
    decay, kl_weight = model_spec.member_method.get_regularization(
        model_spec, _PRIOR_PRECISION[is_image] / rows, rows, noise
    )
    values = {
        "round": round_number,
        "batches": count_batches(rows, site_count, is_image),
        "weight_decay": float(decay if spec.weight_decay is None else spec.weight_decay),
        "kl_weight": kl_weight,
    }
    return {name: np.array(value) for name, value in values.items()}


class TrainingLoop(ABC):
    """Runs the rounds of training, with or without privacy. The run's state holds its progress."""

    def __init__(self, spec: TrainingSpec, run: PlanRun, scaling: Array) -> None:
        self.spec, self.run, self.scaling = spec, run, scaling
        self.network = initial_weights.build_initial_network(spec, run.arguments)
        parameters = self.network.named_parameters(remove_duplicate=False)
        self._trainable_names = [name for name, parameter in parameters if parameter.requires_grad]
        self._custom_class = resolve_custom_class(spec.model_spec, run.arguments.get("model"))
        self.is_new = initial_weights.initialize_state(spec, run)

    def train(self) -> Model:
        """Run the rounds that the checkpoint lacks, and return the last model."""
        spec, state = self.spec, self.run.state
        while (number := state["round"] + 1) <= spec.rounds:
            self.run.progress.update_bar("Training", number - 1, spec.rounds, self.format_status())
            with self.catch_divergence(number):
                total = self.request_update(number, state["params"])
            params = self._apply_server_step(number, state["params"], total.mean)
            self.record_round(number, total, params)
            state.update(round=number, params=params)
            self.run.save()
            self.invoke_callback(number)
        return self.build_model(state["params"])

    def _apply_server_step(self, number: int, params: Parameters, mean: Parameters) -> Parameters:
        """Return the next global parameters, and update the optimizer state in the run's state.

        Only trainable parameters are optimized; buffers take the sites' `mean`. The schedule scales
        the learning rate of FedAdam.
        """
        strategy, state, next_params = self.spec.strategy, self.run.state["server"], params | mean
        if not isinstance(strategy, FedAvgM | FedAdam):
            return next_params
        for name in self._trainable_names:
            delta = (mean[name] - params[name]).float()
            first_moment, second_moment = state.setdefault(name, torch.zeros(2, *delta.shape))
            if isinstance(strategy, FedAvgM):
                step = strategy.learning_rate * first_moment.mul_(strategy.momentum).add_(delta)
            else:
                first_moment.lerp_(delta, 1 - _BETAS[0])
                second_moment.lerp_(delta.square(), 1 - _BETAS[1])
                learning_rate = self.spec.get_schedule_factor(number) * strategy.learning_rate
                step = learning_rate * first_moment / (second_moment.sqrt() + _EPSILON)
            next_params[name] = (params[name] + step).to(params[name].dtype)
        return next_params

    @abstractmethod
    def request_update(self, number: int, params: Parameters) -> Total:
        """Have the sites train `params` for round `number`."""

    @abstractmethod
    def record_round(self, number: int, total: Total, next_params: Parameters) -> None:
        """Add round `number` to the run's state, before that is checkpointed."""

    @abstractmethod
    def invoke_callback(self, number: int) -> None:
        """Report to the researcher's callback, after round `number` is checkpointed."""

    def format_status(self) -> str:
        return ""

    def estimate_noise(self) -> float:
        """Return a regression's noise variance, in the scaled target's unit."""
        return 1.0

    def build_model(self, params: Parameters) -> Model:
        state_dict, noise = self.network.state_dict() | params, self.estimate_noise()
        return Model(self.spec.model_spec, self.scaling, state_dict, noise, self._custom_class)

    @contextlib.contextmanager
    def catch_divergence(self, number: int) -> Iterator[None]:
        try:
            yield
        except JobFailedError as error:
            if error.reason != Failure.NOT_FINITE:
                raise
            reason = "a site's numbers are no longer finite"
            raise self.make_diverged_error(number, reason) from None

    def make_diverged_error(self, number: int, reason: str) -> Diverged:
        return Diverged(
            f"Training diverged in round {number}: {reason}. Submit it again with a learning_rate "
            f"below {self.spec.learning_rate:g}. The error's `model` is the last good one.",
            self.build_model(self.run.state.get("good", self.run.state["params"])),
        )


class ScoredTrainingLoop(TrainingLoop):
    """Training without privacy, where each round also scores the model that it starts from.

    In the run's state, `params` is not scored yet, and `good` is the last model that was.
    """

    def __init__(self, spec: TrainingSpec, run: PlanRun, scaling: Array, row_count: int) -> None:
        super().__init__(spec, run, scaling)
        self._row_count, self.history = row_count, History(spec, run, scaling)
        if self.is_new:
            run.state.update(good=run.state["params"], diverged="")
        if run.state["diverged"]:
            raise Diverged(run.state["diverged"], self.build_model(run.state["good"]))

    def request_update(self, number: int, params: Parameters) -> Total:
        run_round = self.run.backend.run_round
        arguments = {"params": params, "scaling": self.scaling}
        if isinstance(self.spec.strategy, Scaffold):
            gradient = run_round("gradient", number, arguments | {"round": np.array(number)}, None)
            arguments["pooled_gradient"] = gradient.mean
        arguments["pace"] = build_hyperparameters(
            self.spec, number, self._row_count, len(self.run.roster), self.estimate_noise()
        )
        total = run_round("train", number, arguments, None)
        self.record_metrics(number - 1, "", total.sum, total.per_site)
        self.record_metrics(number, "training_", total.sum, total.per_site)
        return total

    def record_round(self, number: int, total: Total, next_params: Parameters) -> None:
        self.history.record_sites(number, total.sites)
        method = self.spec.model_spec.member_method
        for name, value in method.compute_diagnostics(self.network, next_params).items():
            self.history[name][number] = value
        self.run.state["good"] = self.run.state["params"]

    def record_metrics(
        self, number: int, prefix: str, sums: Mapping[str, Any], per_site: Any
    ) -> None:
        """Add to the history, and raise Diverged if the loss has exploded."""
        self.history.record_metrics(number, prefix, sums, per_site)
        baseline_loss = math.log(len(self.spec.model_spec.classes) + 3)
        loss = self.history[f"{prefix}loss"][number]
        if loss > _MAX_LOSS_RATIO * np.fmax(self.history["loss"][0], baseline_loss):
            raise self.make_diverged_error(number, f"the loss rose to {loss:.3g}")

    def invoke_callback(self, number: int) -> None:
        """Report the round before `number`, whose model round `number` has scored."""
        if self.run.callback and number > 1:
            self.run.callback(self.history.get_row(number - 1))

    def format_status(self) -> str:
        return self.history.format_latest()

    def estimate_noise(self) -> float:
        """Return the last round's training loss, unless the noise is known."""
        if known_noise := self.spec.model_spec.member_method.known_noise:
            return float(known_noise * self.scaling[1, -1]) ** 2
        if last_round := self.run.state["round"]:
            return float(self.history["training_loss"][last_round])
        return _INITIAL_NOISE_VARIANCE

    def make_diverged_error(self, number: int, reason: str) -> Diverged:
        error = super().make_diverged_error(number, reason)
        self.run.state["diverged"] = str(error)
        self.run.save()
        return error
