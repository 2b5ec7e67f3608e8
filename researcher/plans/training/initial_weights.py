"""The initial weights of training: from `run(start=)`, or else from the plan's seed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from datasite.models import networks, prediction
from datasite.models.networks import Parameters
from datasite.plans.training.spec import TrainingSpec
from researcher.errors import StudyError
from researcher.models.model import resolve_custom_class
from researcher.plans.run import PlanRun


def build_initial_network(spec: TrainingSpec, arguments: Mapping[str, Any]) -> nn.Module:
    custom_class = resolve_custom_class(spec.model_spec, arguments.get("model"))
    with prediction.use_seed(spec.seed, torch.device("cpu")):
        return networks.build_network(spec.model_spec, custom_class)


def get_transmitted_parameters(module: nn.Module) -> Parameters:
    """Return the state dict without SNGP's covariance, which is large and unused in training."""
    return {name: t for name, t in module.state_dict().items() if not name.endswith(".whitener")}


def checkpoint_start(spec: TrainingSpec, run: PlanRun) -> None:
    """Checkpoint the `start` weights, because a resumed run may not receive them again."""
    if (start := run.arguments.get("start")) is None:
        return
    if "round" in run.state:
        run.progress.print_notice(
            "Training has begun, so it resumes from its checkpoint and ignores `start`."
        )
        return
    module = build_initial_network(spec, run.arguments)
    try:
        module.load_state_dict(start if isinstance(start, Mapping) else start.state_dict())
    except (RuntimeError, AttributeError) as error:
        raise StudyError(f"start does not fit the plan's model. {error}") from None
    run.state["start"] = get_transmitted_parameters(module)
    run.save()


def initialize_state(spec: TrainingSpec, run: PlanRun) -> bool:
    """Add round 0 to the run's state unless training has begun. Return whether it was added."""
    if is_new := "round" not in run.state:
        params = run.state.pop("start", None) or get_transmitted_parameters(
            build_initial_network(spec, run.arguments)
        )
        run.state.update(round=0, params=params, server={})
    return is_new
