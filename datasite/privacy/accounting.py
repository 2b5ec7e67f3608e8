"""Noise calibration with Opacus's Rényi accountant.

All rounds that read a person's rows use one mechanism, so a retry costs the same in any step. The
training and test sets are disjoint, so each gets the full epsilon (parallel composition).
"""

import functools
import warnings
from dataclasses import dataclass

from datasite.privacy.opacus_imports import get_noise_multiplier
from datasite.privacy.spec import Privacy

_RENYI_ORDERS = (
    *(1 + tenths / 10 for tenths in range(2, 30, 2)),
    *(halves / 2 for halves in range(8, 16)),
    *range(8, 32),
    *(round(32 * 2 ** (eighths / 8)) for eighths in range(33)),
)
_TOLERANCE = 0.002  # the true epsilon is at most this fraction below the stated one


@dataclass(frozen=True)
class Mechanism:
    """Sums over Poisson samples, with Gaussian noise of `multiplier` times the sensitivity."""

    multiplier: float
    sample_rate: float
    draw_count: int


@functools.lru_cache
def calibrate(privacy: Privacy, sample_rate: float, draw_count: int) -> Mechanism:
    """Return the smallest noise with which `draw_count` sampled sums satisfy `privacy`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order")  # only early search steps warn
        multiplier = get_noise_multiplier(
            target_epsilon=privacy.epsilon,
            target_delta=privacy.delta,
            sample_rate=sample_rate,
            steps=draw_count,
            accountant="rdp",
            epsilon_tolerance=_TOLERANCE * privacy.epsilon,
            alphas=_RENYI_ORDERS,
        )
    return Mechanism(float(multiplier), sample_rate, draw_count)
