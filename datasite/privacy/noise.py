"""Gaussian noise and Poisson sampling from the operating system's CSPRNG, which has no seed."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from datasite.core.contribution import Contribution
from datasite_crypto import Array

_GRID_BITS = 16


@dataclass(frozen=True)
class Query:
    """A sum that one person changes by at most `sensitivity` in L2 norm."""

    total: Array
    sensitivity: float
    importance: float = 1.0  # relative weight in the division of the round's privacy budget


def draw_uniform(shape: Sequence[int]) -> Array:
    """Return uniform samples from the open interval (0, 1)."""
    bits = np.frombuffer(os.urandom(8 * math.prod(shape)), np.uint64) >> np.uint64(12)
    return ((bits + 0.5) / 2.0**52).reshape(shape)


def sample_people(person_count: int, rate: float) -> Array:
    """Return a mask that includes each person independently with probability `rate`."""
    return draw_uniform([person_count]) < rate


def add_noise(total: Array, std: float) -> Array:
    """Add Gaussian noise with standard deviation `std` to `total`.

    A single sample can take only some floating-point values, which would leak `total`. So four are
    summed, as in Opacus's secure mode, and the sum is rounded to a grid far coarser than float64.
    """
    standard_normal = sum(ndtri(draw_uniform(np.shape(total))) for _ in range(4)) / 2
    grid = 2.0 ** (math.floor(math.log2(std)) - _GRID_BITS)
    return np.asarray(np.round((total + std * standard_normal) / grid) * grid)


def release_queries(queries: Mapping[str, Query], multiplier: float) -> Contribution:
    """Add noise so that all `queries` together are one Gaussian mechanism with `multiplier`."""
    total_importance = sum(query.importance for query in queries.values())
    stds = {
        name: multiplier * query.sensitivity * math.sqrt(total_importance / query.importance)
        for name, query in queries.items()
    }
    totals = {name: add_noise(queries[name].total, std) for name, std in stds.items()}
    variances = {name: std**2 for name, std in stds.items()}
    return Contribution(sum={"totals": totals, "variances": variances})
