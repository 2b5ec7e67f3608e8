"""The driver of `Evaluation`, which scores a model on pooled rows. `Training` ends with it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit, logit

from datasite.core.text import format_list
from datasite.features.variables import Variable, get_level_names
from datasite.models.networks import Parameters
from datasite.models.spec import ModelSpec
from datasite.plans.evaluation.spec import EvaluationSpec
from datasite_crypto import Array
from researcher.errors import StudyError
from researcher.models.model import Model
from researcher.plans.evaluation.metrics import Ranking
from researcher.plans.evaluation.result import EvaluationResult
from researcher.plans.evaluation.scores import Scores
from researcher.plans.run import PlanRun, StepSpec
from researcher.plans.solvers import moments

_PASS_COUNT = 3
_TOTAL_THRESHOLDS, _MIN_THRESHOLDS = 2048, 128


def check_classes(target: Variable, unknown_class_count: int, advice: str) -> None:
    """Raise `StudyError` if any row has a target value outside the model's classes."""
    if unknown_class_count:
        classes = format_list(get_level_names(target)[:-1])
        raise StudyError(f"Some rows of {target.name!r} are none of {classes}. {advice}.")


def build_score_step(model_spec: ModelSpec, params: Parameters, per_site: bool) -> StepSpec:
    class_count = len(model_spec.classes)
    curve_count = 1 if class_count == 2 else class_count
    per_curve = max(_MIN_THRESHOLDS, _TOTAL_THRESHOLDS // max(curve_count, 2)) - 1
    thresholds = np.tile(expit(np.sinh(np.linspace(-4.3, 4.3, per_curve))), (curve_count, 1))
    scaling = moments.make_neutral_scaling(model_spec.variables)
    example = {"params": params, "scaling": scaling}
    example |= {"noise": np.array(1.0), "thresholds": thresholds}
    return StepSpec(example, _PASS_COUNT if class_count else 1, ["confusion"] * per_site)


def build_steps(spec: EvaluationSpec, arguments: Mapping[str, Any]) -> dict[str, StepSpec]:
    params = _get_model(spec, arguments).params
    return {"score": build_score_step(spec.model_spec, params, spec.per_site)}


def _get_model(spec: EvaluationSpec, arguments: Mapping[str, Any]) -> Model:
    model = arguments.get("model")
    if not isinstance(model, Model) or model.model_spec != spec.model_spec:
        raise StudyError("A request does not store the weights. Pass them: run(model=model).")
    return model


def run_plan(spec: EvaluationSpec, run: PlanRun) -> EvaluationResult:
    model = _get_model(spec, run.arguments)
    if run.state.setdefault("model", model.digest) != model.digest:
        raise StudyError("This study has scored another model. Submit a new Evaluation.")
    run.progress.update_bar("Scoring", 0, 1)
    scores = score_model(run, model)
    target, advice = spec.model_spec.target, "Ask the owners for the classes that the model knows"
    check_classes(target, scores.sums["no_class"], advice)
    if not scores.sums["rows"]:
        raise StudyError(f"No row has a value of {target.name!r} to score. Choose other data.")
    run.progress.update_bar("Scored", 1, 1)
    rows = {"scored": scores.sums["rows"], "left out, with no target": scores.sums["no_target"]}
    return EvaluationResult(run.study_facts, spec, model, scores, rows)


def score_model(run: PlanRun, model: Model) -> Scores:
    """Score `model`. Each pass refines the thresholds where the previous bins had many rows."""
    step = build_score_step(model.model_spec, model.params, False)
    arguments = step.example | {"scaling": model.scaling, "noise": np.array(model.noise)}
    edges, counts = [], []
    for _ in range(step.rounds):
        total = run.run_step("score", **arguments)
        if not model.model_spec.classes:
            return Scores(model, total.sum, total.per_site, [])
        edges.append(arguments["thresholds"])
        counts.append(total.sum["up_to"])
        positives = total.sum["confusion"].sum(axis=1)[-len(edges[0]) :]
        rows = np.column_stack([total.sum["rows"] - positives, positives])
        all_edges, all_counts = np.concatenate(edges, 1), np.concatenate(counts, 2)
        curves = list(map(_sort_edges, all_edges, all_counts, rows, strict=True))
        refined = [_refine_thresholds(*curve, edges[0].shape[1]) for curve in curves]
        arguments["thresholds"] = np.array(refined)
    bins = [np.diff(cumulative)[:, ::-1].astype(np.float64) for _, cumulative in curves]
    rankings = [Ranking(*bin_counts[:, bin_counts.any(axis=0)]) for bin_counts in bins]
    return Scores(model, total.sum, total.per_site, rankings)


def _sort_edges(edges: Array, cumulative: Array, rows: Array) -> tuple[Array, Array]:
    """Return the sorted logit edges and the cumulative negatives and positives, with endpoints."""
    order = np.argsort(edges)
    cumulative_counts = np.column_stack([[0, 0], cumulative[:, order], rows])
    return np.concatenate([[-746], logit(edges[order]).clip(-746, 38), [38]]), cumulative_counts


def _refine_thresholds(edges: Array, cumulative: Array, count: int) -> Array:
    """Return `count` thresholds, spaced by each bin's contribution to the ranking error."""
    negatives, positives = np.diff(cumulative) / np.maximum(cumulative[:, -1:], 1)
    has_tied_positives = np.diff(cumulative[1]) > 1
    error_weights = np.sqrt(negatives * positives) + positives * has_tied_positives / 4 + 1e-12
    boundaries = np.append(0, error_weights.cumsum())
    positions = np.linspace(0, boundaries[-1], count + 2)[1:-1]
    return np.asarray(expit(np.interp(positions, boundaries, edges)))
