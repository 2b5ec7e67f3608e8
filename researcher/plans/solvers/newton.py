"""Newton's method with backtracking, for any convex loss whose derivatives the sites can sum."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from datasite_crypto import Array

_TOLERANCE = 1e-9  # a step this small, relative to the coefficients, ends the fit
_MIN_PIVOT = 1e-11  # a squared Cholesky pivot of the scaled Hessian below this is singular


@dataclass(frozen=True)
class Derivatives:
    loss: float
    gradient: Array
    hessian: Array


class CollinearityError(Exception):
    """The first Hessian is singular. Coefficient `indices[0]` depends on the other `indices`."""

    def __init__(self, indices: list[int]) -> None:
        self.indices = indices


class ConvergenceError(Exception):
    """The loss has no finite minimum within the allowed steps. `step` is the last Newton step."""

    def __init__(self, step: Array) -> None:
        self.step = step


def minimize(
    evaluate: Callable[[Array], Derivatives | None], start: Array, max_steps: int, row_count: int
) -> tuple[Array, Derivatives]:
    """Return the coefficients that minimise a loss, and the last derivatives.

    Args:
        evaluate: Returns the pooled derivatives at the given coefficients, or None if the step to
            them was too long. Each call costs one round.
        start: The initial coefficients, which should be on a scale near 1.
        max_steps: The maximum number of calls of `evaluate`.
        row_count: The number of rows in the loss, which scales the tolerances.
    """
    coefficients, step, best_loss = start, np.zeros(len(start)), np.inf
    for number in range(max_steps):
        derivatives = evaluate(coefficients + step)
        if not derivatives or derivatives.loss > best_loss + 1e-9 * (abs(best_loss) + row_count):
            step /= 4
            continue
        coefficients, best_loss = coefficients + step, derivatives.loss
        cholesky = _Cholesky(derivatives.hessian)
        if dependent := cholesky.find_dependent_indices():
            if not number:
                raise CollinearityError(dependent)
            break  # the curvature has vanished along a direction of unbounded descent
        step = -cholesky.solve(derivatives.gradient)
        is_flat = np.abs(step @ derivatives.gradient) < 1e-22 * row_count
        tolerance_factor = 1e3 if is_flat or number == max_steps - 1 else 1
        if np.abs(step).max() < tolerance_factor * _TOLERANCE * max(1, np.abs(coefficients).max()):
            return coefficients + step, derivatives
    raise ConvergenceError(step)


class _Cholesky:
    """A Hessian scaled to a unit diagonal, and its Cholesky factor, which may be partial."""

    def __init__(self, hessian: Array) -> None:
        self._scale = np.sqrt(np.maximum(hessian.diagonal(), 1e-300))
        self._correlation = hessian / np.outer(self._scale, self._scale)
        self._factor, self._failed_order = linalg.lapack.dpotrf(self._correlation)

    def solve(self, gradient: Array) -> Array:
        scaled_solution = linalg.cho_solve((self._factor, False), gradient / self._scale)
        return np.asarray(scaled_solution / self._scale)

    def find_dependent_indices(self) -> list[int]:
        """Return the first linearly dependent index, then the indices it depends on, or []."""
        failed_order, correlation = self._failed_order, self._correlation
        pivots = self._factor.diagonal()[: failed_order - 1 if failed_order else None] ** 2
        small = np.flatnonzero(pivots < _MIN_PIVOT)
        if not (failed_order or len(small)):
            return []
        term = small[0] if len(small) else failed_order - 1
        weights = np.linalg.lstsq(correlation[:term, :term], correlation[:term, term])[0]
        return [int(term), *np.flatnonzero(np.abs(weights) > 1e-4).tolist()]
