"""Plain additive secret sharing, built on the same primitives as secure aggregation."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np
from numpy.typing import ArrayLike

from datasite_crypto.errors import AggregationError
from datasite_crypto.fixed import (
    DTYPES,
    MAX_ADDENDS,
    WIDE,
    compute_magnitude,
    decode_as,
    encode_into,
    is_integer,
)
from datasite_crypto.masks import Masks
from datasite_crypto.rings import Z256, Array


@dataclass(frozen=True, repr=False)
class Encoded:
    """An array of fixed-point numbers, or a share of one. `+` adds in the ring."""

    packed: bytes
    shape: tuple[int, ...]
    is_integral: bool
    addends: float = 1  # the number of secrets summed, tracked to detect overflow

    def __add__(self, other: Encoded) -> Encoded:
        if self.shape != other.shape:
            raise AggregationError(f"cannot add shapes {self.shape} and {other.shape}")
        addends = self.addends + other.addends
        if addends > MAX_ADDENDS:
            raise AggregationError(f"a total of more than {MAX_ADDENDS} secrets could overflow")
        lanes = _unpack_lanes(self)
        Z256.add(lanes, other.packed)
        return Encoded(
            Z256.pack(lanes), self.shape, self.is_integral and other.is_integral, addends
        )


def encode(values: ArrayLike) -> Encoded:
    """Encode numbers in fixed point, with 128 integer bits and 128 fraction bits.

    Args:
        values: Real numbers of up to 64 bits, in any shape.

    Raises:
        AggregationError: The dtype is unsupported, or a value is not finite or is too large.
    """
    array = np.asarray(values)
    if array.dtype.name not in DTYPES:
        raise AggregationError(f"cannot encode {array.dtype}; use real numbers of up to 64 bits")
    compute_magnitude("the array", array)
    lanes = Z256.zeros(array.size)
    encode_into(lanes, array.reshape(-1), 1.0, WIDE)
    return Encoded(Z256.pack(lanes), array.shape, is_integer(array.dtype))


def decode(encoded: Encoded) -> Array:
    """Decode fixed-point numbers.

    Args:
        encoded: The result of `encode` or `reconstruct`, or a sum of such results.

    Returns:
        An int64 array if every input was an integer array, otherwise a float64 array.
    """
    dtype = DTYPES["int64" if encoded.is_integral else "float64"]
    return decode_as("the array", _unpack_lanes(encoded), WIDE, dtype).reshape(encoded.shape)


def share(secret: Encoded, parties: int) -> list[Encoded]:
    """Split a secret into additive shares.

    Args:
        secret: The result of `encode`.
        parties: Number of shares, at least 2.

    Returns:
        Shares that sum to `secret`. Any proper subset is uniformly random.

    Raises:
        AggregationError: `parties` is less than 2.
    """
    if parties < 2:
        raise AggregationError("sharing needs at least 2 parties")
    remainder = _unpack_lanes(secret)
    parts = []
    for _ in range(parties - 1):
        lanes = np.zeros_like(remainder)
        Masks.random().apply(Z256, lanes)
        parts.append(Z256.pack(lanes))
        Z256.subtract(remainder, parts[-1])
    parts.append(Z256.pack(remainder))
    return [replace(secret, packed=part, addends=secret.addends / parties) for part in parts]


def reconstruct(shares: Iterable[Encoded]) -> Encoded:
    """Return the sum of `shares`, which is the secret if all of its shares are present.

    Raises:
        AggregationError: `shares` is empty, their shapes differ, or the sum could overflow.
    """
    parts = list(shares)
    if not parts:
        raise AggregationError("there are no shares to add")
    return reduce(add, parts)


def _unpack_lanes(encoded: Encoded) -> Array:
    return np.frombuffer(encoded.packed, Z256.wire).astype(Z256.lane)
