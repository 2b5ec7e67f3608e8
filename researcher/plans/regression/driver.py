"""The driver of `Regression`: linear, logistic and Poisson models, fitted by Newton's method."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg, stats

from datasite.core.text import format_count, format_list
from datasite.features.variables import count_slots, get_level_names
from datasite.plans.regression.spec import RegressionSpec
from datasite_crypto import Array
from researcher.errors import StudyError
from researcher.plans.regression.result import RegressionResult
from researcher.plans.run import PlanRun, StepSpec
from researcher.plans.solvers import moments, newton
from researcher.plans.solvers.moments import PooledMoments

_MAX_NEWTON_STEPS = 40


def build_steps(spec: RegressionSpec, arguments: Mapping[str, Any]) -> dict[str, StepSpec]:
    return {"moments": moments.build_step(spec.variables), "newton": _build_newton_step(spec)}


def run_plan(spec: RegressionSpec, run: PlanRun) -> RegressionResult:
    pooled = moments.compute_pooled_moments(run, spec.variables)
    names, design_columns, references = _build_design(spec, pooled)
    _check_rows(spec, pooled, len(names))
    scaling = pooled.compute_scaling()
    fitted, derivatives = _fit_model(spec, run, pooled, names, design_columns)
    covariance, residual_dof = linalg.inv(derivatives.hessian), pooled.rows - len(names)
    # Transform from the scaled design matrix back to the columns' original units.
    centre, factor = scaling[:, design_columns[1:] - 1]
    transform = np.diag([1, *factor])
    transform[0, 1:] = -centre * factor
    coef, distribution = transform @ fitted, stats.norm
    fit = {"rows": pooled.rows, "rows_left_out": pooled.first_round_sums["all_rows"] - pooled.rows}
    if spec.family == "gaussian":
        target_centre, target_factor = scaling[:, pooled.slot_slices[spec.target].start]
        coef /= target_factor
        coef[0] += target_centre
        covariance *= 2 * derivatives.loss / residual_dof / target_factor**2
        distribution = stats.t(residual_dof)
        fit["r_squared"] = 1 - 2 * derivatives.loss / pooled.rows
    else:
        fit["log_likelihood"] = -derivatives.loss
    std_err = np.sqrt(np.einsum("ij,jk,ik->i", transform, covariance, transform, optimize=True))
    with np.errstate(all="ignore"):
        p_value = 2 * distribution.sf(np.abs(coef / std_err))
    margin = distribution.ppf(0.975) * std_err
    columns = {"coef": coef, "std_err": std_err, "p_value": p_value}
    table = pd.DataFrame(columns | {"low": coef - margin, "high": coef + margin}, names)
    return RegressionResult(run.study_facts, spec, table, fit, references)


def _build_newton_step(spec: RegressionSpec) -> StepSpec:
    coefficients = np.zeros(1 + count_slots(spec.features))
    scaling = moments.make_neutral_scaling(spec.variables)
    example = {"scaling": scaling, "coefficients": coefficients}
    return StepSpec(example, 3 if spec.family == "gaussian" else _MAX_NEWTON_STEPS)


def _fit_model(
    spec: RegressionSpec, run: PlanRun, pooled: PooledMoments, names: list[str], columns: Array
) -> tuple[Array, newton.Derivatives]:
    """Fit the terms `names`, which are at `columns` of the sites' scaled design matrix."""
    scaling, step = pooled.compute_scaling(), _build_newton_step(spec)
    step_numbers = itertools.count()

    def evaluate(coefficients: Array) -> newton.Derivatives | None:
        run.progress.update_bar("Fitting", next(step_numbers), step.rounds)
        padded = step.example["coefficients"]
        padded[columns] = coefficients
        sums = run.run_step("newton", scaling=scaling, coefficients=padded).sum
        if sums["overshot"]:
            return None
        hessian = sums["hessian"][np.ix_(columns, columns)]
        return newton.Derivatives(sums["loss"], sums["gradient"][columns], hessian)

    start = np.zeros(len(columns))
    if spec.family == "poisson":
        rate = pooled.mean[0, pooled.slot_slices[spec.target].start]
        start[0] = np.log(rate / (pooled.mean[0, -1] if spec.exposure else 1))
    try:
        solution = newton.minimize(evaluate, start, step.rounds, pooled.rows)
    except newton.CollinearityError as error:
        term, *others = (names[index] for index in error.indices)
        raise StudyError(
            f"{term!r} is collinear with {format_list(map(repr, others))}, so their effects "
            "are not identifiable. Leave one of them out, and submit again."
        ) from None
    except newton.ConvergenceError as error:
        growth = np.abs(error.step[1:])
        growing = [names[1 + i] for i in np.argsort(-growth) if growth[i] >= 0.3 * growth.max()]
        raise StudyError(
            f"Separation: {format_list(map(repr, growing))} can predict {spec.target.name!r} "
            "perfectly in some rows, so the coefficient is unbounded. Leave it out or merge "
            "its levels, and submit again."
        ) from None
    step_count = next(step_numbers)
    run.progress.update_bar("Fitting", step_count, step_count)
    return solution


def _build_design(
    spec: RegressionSpec, pooled: PooledMoments
) -> tuple[list[str], Array, dict[str, str]]:
    """Return the term names, their design matrix columns, and each category's reference level."""
    names, design_columns, references = ["Intercept"], [0], {}
    for feature in spec.features:
        slots = pooled.slot_slices[feature]
        if not pooled.squares[0, slots].any() and pooled.rows:
            raise StudyError(
                f"{feature.name!r} is the same in every row that is used, so it is collinear "
                "with the intercept. Leave it out, and submit again."
            )
        if not feature.levels:
            names.append(feature.name)
            design_columns.append(1 + slots.start)
        elif len(observed := np.flatnonzero(pooled.totals[0, slots])):
            levels = get_level_names(feature)
            references[feature.name] = levels[observed[0]]
            names += [f"{feature.name}[T.{levels[column]}]" for column in observed[1:]]
            design_columns += [1 + slots.start + column for column in observed[1:]]
    return names, np.array(design_columns), references


def _check_rows(spec: RegressionSpec, pooled: PooledMoments, term_count: int) -> None:
    target, slots = spec.target, pooled.slot_slices[spec.target]
    sums, problem = pooled.first_round_sums, ""
    if pooled.rows <= term_count:
        problem = (
            f"Only {format_count(pooled.rows, 'row')} of {sums['all_rows']:,} are "
            "complete. Leave out the features with the most missing values"
        )
    elif sums["unfit_rows"]:
        problem = f"family='poisson' requires target {target.name!r} >= 0"
        if spec.exposure:
            problem += f" and exposure {spec.exposure.name!r} > 0"
        problem += ". Choose other columns"
    elif target.levels and pooled.totals[0, slots][-1]:
        problem = (
            f"{target.name!r} has values besides {format_list(get_level_names(target)[:-1])}, "
            "and a binomial regression needs two. Use Training, or another family"
        )
    elif not pooled.squares[0, slots].any():
        problem = f"{target.name!r} is constant in the complete rows. Choose another target"
    if problem:
        raise StudyError(f"{problem}, and submit again.")
