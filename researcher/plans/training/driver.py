"""The driver of `Training`: scale the features, train a model, and score it on test rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from datasite.core.contribution import Contribution
from datasite.core.text import format_count
from datasite.plans.training.spec import TrainingSpec
from datasite.plans.training.strategies import Scaffold
from datasite_crypto import Array
from researcher.errors import StudyError
from researcher.models.model import Model
from researcher.plans.evaluation.driver import build_score_step, check_classes, score_model
from researcher.plans.run import PlanRun, StepSpec
from researcher.plans.solvers import moments
from researcher.plans.training import initial_weights
from researcher.plans.training.loop import ScoredTrainingLoop, build_hyperparameters
from researcher.plans.training.result import TrainingResult


def build_steps(spec: TrainingSpec, arguments: Mapping[str, Any]) -> dict[str, StepSpec]:
    network = initial_weights.build_initial_network(spec, arguments)
    scaling = moments.make_neutral_scaling(spec.variables)
    common = {"params": initial_weights.get_transmitted_parameters(network), "scaling": scaling}
    example = common | {"pace": build_hyperparameters(spec, 1, 1000, 1, 1)}
    steps = {"moments": moments.build_step(spec.variables)}
    if isinstance(spec.strategy, Scaffold):
        steps["gradient"] = StepSpec(common | {"round": np.array(1)}, spec.rounds)
        trainable = {n: p for n, p in network.named_parameters() if p.requires_grad}
        example["pooled_gradient"] = {n: torch.zeros_like(p) for n, p in trainable.items()}
    per_site = ["confusion", "training_confusion"] * spec.per_site
    steps["train"] = StepSpec(example, spec.rounds, per_site)
    if spec.model_spec.member_method.needs_posterior(spec.model_spec):
        steps["posterior"] = StepSpec(common)
    if spec.test_share:
        steps["score"] = build_score_step(spec.model_spec, network.state_dict(), spec.per_site)
    return steps


def run_plan(spec: TrainingSpec, run: PlanRun) -> TrainingResult:
    run.progress.update_bar("Scaling", run.state.get("round", 0), spec.rounds)
    initial_weights.checkpoint_start(spec, run)
    scaling, rows = run.load_summary("moments") or _compute_scaling_and_row_counts(spec, run)
    loop = ScoredTrainingLoop(spec, run, scaling, rows["training"])
    model, scores = loop.train(), None
    with loop.catch_divergence(spec.rounds):
        if spec.model_spec.member_method.needs_posterior(spec.model_spec):
            run.reset_sites()
            model = _fit_posterior(run, model)
        if spec.test_share:
            run.reset_sites()
            scores = score_model(run, model)
            loop.record_metrics(spec.rounds, "", scores.sums, scores.per_site)
    loop.invoke_callback(spec.rounds + 1)
    run.progress.update_bar("Trained", spec.rounds, spec.rounds, loop.history.format_latest())
    return TrainingResult(run.study_facts, spec, model, scores, rows, *loop.history.build_tables())


def _fit_posterior(run: PlanRun, model: Model) -> Model:
    total = run.run_step("posterior", params=run.state["params"], scaling=model.scaling)
    pooled, model_spec = Contribution(total.mean, total.weight, total.sum), model.model_spec
    noise = model_spec.member_method.fit_posterior(model.network, model_spec, pooled)
    return replace(model, params=dict(model.network.state_dict()), noise=noise)


def _compute_scaling_and_row_counts(
    spec: TrainingSpec, run: PlanRun
) -> tuple[Array, dict[str, int]]:
    pooled = moments.compute_pooled_moments(run, spec.variables)
    _check_rows(spec, pooled)
    rows = {"training": pooled.rows, "held out": pooled.first_round_sums["test_rows"]}
    rows["left out, with no target"] = pooled.first_round_sums["no_target"]
    run.checkpoint_summary("moments", summary := (pooled.compute_scaling(), rows))
    return summary


def _check_rows(spec: TrainingSpec, pooled: moments.PooledMoments) -> None:
    target, first_round_sums = spec.model_spec.target, pooled.first_round_sums
    advice = (
        f"To train on them, list every class in levels={{{target.name!r}: [...]}}; or pass "
        "task='regression' if it is a quantity"
    )
    check_classes(target, first_round_sums["no_class"], advice)
    if not pooled.squares[0, pooled.slot_slices[target]].any():
        raise StudyError(
            f"{target.name!r} has only one {'class' if target.levels else 'value'} in the "
            f"{format_count(pooled.rows, 'training row')}. Choose another target."
        )
    if spec.test_share and not first_round_sums["test_rows"]:
        raise StudyError("No row was held out. Use another seed or a larger test_share.")
