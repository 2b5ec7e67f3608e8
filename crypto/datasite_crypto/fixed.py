"""Fixed-point encoding of numbers in a ring, so that masks cancel exactly.

A value that could overflow the total is rejected, never clipped.
"""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple, cast

import numpy as np
lazy import ml_dtypes

from datasite_crypto.errors import DtypeOverflowError, UnrepresentableError
from datasite_crypto.rings import LIMB_BITS, Z256, Array, Ring

_INTEGER_NAMES = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_DTYPE_NAMES = dict.fromkeys([*_INTEGER_NAMES, "float16", "float32", "float64", "bfloat16"])


class _Dtypes(Mapping[str, np.dtype[Any]]):
    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name == "bfloat16":
            return cast(np.dtype[Any], np.dtype(ml_dtypes.bfloat16))
        if name not in _DTYPE_NAMES:
            raise KeyError(name)
        return np.dtype(name)

    def __iter__(self) -> Iterator[str]:
        return iter(_DTYPE_NAMES)

    def __len__(self) -> int:
        return len(_DTYPE_NAMES)


DTYPES = _Dtypes()

MAX_ADDENDS = 2**15
MAX_MAGNITUDE = 2.0**111  # MAX_ADDENDS of these stay below 2^127, where WIDE overflows

BLOCK_BYTES = 128 * 1024  # a block and its temporaries stay in the processor's cache
_SIGNED_DTYPES: dict[int, np.dtype[Any]] = {4: np.dtype("<i4"), 8: np.dtype("<i8")}
_LIMB_SCALES = 2.0 ** (128 - LIMB_BITS * np.arange(Z256.limbs))


class Format(NamedTuple):
    """The number x is the ring element round(x * 2^fraction_bits)."""

    ring: Ring
    fraction_bits: int


WIDE = Format(Z256, 128)


def is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"


def compute_magnitude(name: str, values: Array, weight: float = 1.0) -> float:
    """Return `weight * max(abs(values))`. Raise UnrepresentableError if it cannot be encoded."""
    if values.size == 0 or weight == 0:
        return 0.0
    largest = 0.0
    flat = values.reshape(-1)
    block_size = 4 * BLOCK_BYTES // values.itemsize
    for start in range(0, flat.size, block_size):
        block = flat[start : start + block_size]
        # argmax and argmin also find a NaN, at a third of the cost of max and min.
        high, low = float(block[block.argmax()]) * weight, float(block[block.argmin()]) * weight
        if not (high < MAX_MAGNITUDE and low > -MAX_MAGNITUDE):  # a NaN fails both
            raise UnrepresentableError(name)
        largest = max(largest, high, -low)
    return largest


def encode_into(lanes: Array, values: Array, weight: float, fmt: Format) -> None:
    """Write `weight * values` into `lanes`. The caller must check that `fmt` can represent it."""
    if weight == 0:  # the mean of zero rows is often NaN, and must contribute nothing
        lanes.fill(0)
        return
    encode = _encode_wide if fmt == WIDE else _encode_narrow
    block_size = BLOCK_BYTES // (8 * fmt.ring.limbs)
    for start in range(0, values.size, block_size):
        block = values[start : start + block_size]
        encode(fmt.ring.slice_elements(lanes, start, block.size), block, weight, fmt)


def _encode_narrow(lanes: Array, values: Array, weight: float, fmt: Format) -> None:
    factor = math.ldexp(weight, fmt.fraction_bits)
    if not (factor == 1 and is_integer(values.dtype)):
        values = values.astype(np.float64)
        values *= factor
        np.rint(values, out=values)
    _view_signed(lanes)[:] = values


def _encode_wide(lanes: Array, values: Array, weight: float, fmt: Format) -> None:
    if is_integer(values.dtype):  # float64 would lose the low bits of a large count
        factor = int(math.ldexp(weight, fmt.fraction_bits))
        products = [(x * factor).to_bytes(32, "little", signed=True) for x in values.tolist()]
        lanes[:] = np.frombuffer(b"".join(products), Z256.wire)
        return
    # Row k is the number shifted down by k limbs. Each step here is exact in float64.
    shifted = _LIMB_SCALES[:, None] * (values.astype(np.float64) * weight)
    np.rint(shifted, out=shifted)
    shifted[:-1] -= shifted[1:] * 2.0**LIMB_BITS
    np.copyto(lanes.reshape(-1, Z256.limbs).T, shifted, casting="unsafe")


def decode_as(
    name: str, lanes: Array, fmt: Format, dtype: np.dtype[Any], divisor: Fraction | int = 1
) -> Array:
    """Return the elements divided by `divisor`, rounded to the nearest value of `dtype`."""
    if is_integer(dtype):
        integers = _decode_integers(lanes, fmt, divisor)
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if integers.size and not low <= int(integers.min()) <= int(integers.max()) <= high:
            raise DtypeOverflowError(name, dtype)
        return integers.astype(dtype)
    result = np.empty(lanes.size // fmt.ring.limbs, dtype)
    block_size = BLOCK_BYTES // (8 * fmt.ring.limbs)
    float_divisor = divisor.numerator / divisor.denominator
    with np.errstate(over="ignore"):
        for start in range(0, result.size, block_size):
            block = result[start : start + block_size]
            block[:] = _decode_floats(
                fmt.ring.slice_elements(lanes, start, block_size), fmt, float_divisor
            )
            if not np.isfinite(block).all():
                raise DtypeOverflowError(name, dtype)
    return result


def _decode_integers(lanes: Array, fmt: Format, divisor: Fraction | int) -> Array:
    if fmt == WIDE:
        unit = int(divisor * 2**fmt.fraction_bits)
        return np.array(
            [_divide_rounded(total, unit) for total in Z256.to_integers(lanes)], dtype=object
        )
    if fmt.fraction_bits == 0 and divisor == 1:
        return _view_signed(lanes)
    integers: Array = np.rint(_decode_floats(lanes, fmt, float(divisor)))
    return integers


def _divide_rounded(numerator: int, denominator: int) -> int:
    quotient, remainder = divmod(numerator, denominator)
    return quotient + (2 * remainder + quotient % 2 > denominator)  # ties round to even


def _decode_floats(lanes: Array, fmt: Format, divisor: float) -> Array:
    if fmt != WIDE:
        numbers = _view_signed(lanes).astype(np.float64)
        numbers /= math.ldexp(divisor, fmt.fraction_bits)
        return numbers
    # Limbs of one sign add up in float64 without cancelling, so negate the negative elements.
    Z256.propagate_carries(lanes)
    limbs = lanes.reshape(-1, Z256.limbs)
    negative = limbs[:, -1] >> (LIMB_BITS - 1)
    absolute = limbs ^ (negative * (2**LIMB_BITS - 1))[:, None]
    absolute[:, 0] += negative
    signed: Array = (absolute / _LIMB_SCALES).sum(axis=1) * (1 - 2 * negative) / divisor
    return signed


def _view_signed(lanes: Array) -> Array:
    return lanes.view(_SIGNED_DTYPES[lanes.itemsize])
