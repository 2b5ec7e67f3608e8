"""Assigns each tensor to a sum and a fixed-point format, identically on every party."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from datasite_crypto.errors import ProtocolError
from datasite_crypto.fixed import MAX_ADDENDS, MAX_MAGNITUDE, WIDE, Format, is_integer
from datasite_crypto.rings import Z32, Z64, Z256, Ring

_MAX_SMALL_SIZE, _MIN_SMALL_BUDGET = 4096, 64
CHUNK_BYTES = 1 << 20
MIN_WEIGHT, MAX_WEIGHT = 2.0**-64, 2.0**53
TOLERANCE, TOLERANCE_FLOAT64 = 1e-7, 1e-15


def choose_chunk_size(total_bytes: int) -> int:
    """Return the chunk size for `total_bytes`. Small transfers use half, to limit buffer memory."""
    return CHUNK_BYTES if total_bytes >= 8 * CHUNK_BYTES else CHUNK_BYTES // 2


@dataclass(frozen=True)
class Tensor:
    """The name, shape, dtype and reduction of one aggregated array."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    averaged: bool = False  # a weighted mean over the sites, rather than a sum

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def is_narrow_float(self) -> bool:
        """Whether this is a float of at most 32 bits."""
        return not is_integer(self.dtype) and self.dtype.itemsize <= 4


@dataclass(frozen=True)
class Bounds:
    """The total weight and a magnitude bound for each large tensor, decoded from the first sum."""

    weight: float
    magnitudes: tuple[float, ...]


class Slot(NamedTuple):
    """A contiguous range of elements in one ring's vector."""

    format: Format
    start: int
    size: int


class Packing:
    """The layout of one sum: a vector per ring, split into slots. Slot 0 is the check word."""

    def __init__(self, segments: Sequence[tuple[Format, int]]) -> None:
        self.counts = {Z256: 0, Z64: 0, Z32: 0}
        self.slots: list[Slot] = []
        for fmt, size in [(WIDE, 1), *segments]:
            self.slots.append(Slot(fmt, self.counts[fmt.ring], size))
            self.counts[fmt.ring] += size
        self.share_bytes = sum(ring.width * count for ring, count in self.counts.items())

    def iter_chunks(self) -> Iterator[tuple[Ring, int, int]]:
        """Yield the ring, start and length of each chunk of a share, in the order sent."""
        for ring, count in self.counts.items():
            chunk_length = choose_chunk_size(self.share_bytes) // ring.width
            for start in range(0, count, chunk_length):
                yield ring, start, min(chunk_length, count - start)

    @cached_property
    def encoded_formats(self) -> bytes:
        rows = [n for (ring, bits), _, size in self.slots for n in (ring.bits, bits, size)]
        return np.array(rows, ">i8").tobytes()


class Layout:
    """The tensors that every site contributes to a round."""

    def __init__(self, tensors: Sequence[Tensor], sites: int) -> None:
        self.tensors = tuple(tensors)
        self.sites = sites
        small = _select_small_tensors(self.tensors)
        self.small = sorted(small)
        self.large = [index for index in range(len(tensors)) if index not in small]
        sizes = [1, len(self.large), *(tensors[index].size for index in self.small)]
        self.first = Packing([(WIDE, size) for size in sizes])  # weight, magnitudes, tensors

    def pack_second_sum(self, bounds: Bounds) -> Packing:
        """Return the packing of the large tensors. Raise ProtocolError if `bounds` is invalid."""
        if (
            len(bounds.magnitudes) != len(self.large)
            or not (bounds.weight == 0 or MIN_WEIGHT <= bounds.weight <= MAX_WEIGHT * MAX_ADDENDS)
            or not all(
                2.0**-128 <= bound <= MAX_MAGNITUDE * MAX_ADDENDS for bound in bounds.magnitudes
            )
        ):
            raise ProtocolError("the announced bounds do not fit the layout")
        large = [self.tensors[index] for index in self.large]
        return Packing(
            [
                (self._choose_format(tensor, bound, bounds.weight), tensor.size)
                for tensor, bound in zip(large, bounds.magnitudes, strict=True)
            ]
        )

    def _choose_format(self, tensor: Tensor, bound: float, weight: float) -> Format:
        """Return the narrowest format that cannot overflow and meets the error tolerance."""
        integer = is_integer(tensor.dtype)
        divisor = max(weight, MIN_WEIGHT) if tensor.averaged else 1.0
        _, integer_bits = math.frexp(bound * (1 + 2.0**-16))  # margin for each site's rounding
        for ring in (Z32, Z64):
            fraction_bits = ring.bits - 1 - integer_bits
            error = math.ldexp(self.sites / 2, -fraction_bits) / divisor
            if integer and not tensor.averaged:
                fits, fraction_bits = fraction_bits >= 0, 0
            elif integer:  # its products pass through float64, and must stay accurate
                fits = ring is Z64 and error + bound / divisor * 2.0**-52 < TOLERANCE
            elif tensor.is_narrow_float:
                fits = error < TOLERANCE
            else:
                fits = ring is Z64 and error < TOLERANCE_FLOAT64
            if fits:
                return Format(ring, fraction_bits)
        return WIDE


def _select_small_tensors(tensors: Sequence[Tensor]) -> set[int]:
    """Return the indices of the tensors in the first sum, where float32 takes 8 times the bytes."""
    model_size = sum(t.size for t in tensors if t.is_narrow_float and t.averaged)
    # A model that needs the second sum anyway spends under 1% more bytes on the first.
    mean_budget = _MAX_SMALL_SIZE
    if model_size > _MAX_SMALL_SIZE:
        mean_budget = min(max(model_size // 1024, _MIN_SMALL_BUDGET), _MAX_SMALL_SIZE)
    budgets = {True: mean_budget, False: _MAX_SMALL_SIZE}  # keyed by `averaged`
    small = set()
    for index, tensor in sorted(enumerate(tensors), key=lambda item: item[1].size):
        if tensor.size <= (1 if tensor.is_narrow_float else _MAX_SMALL_SIZE):
            small.add(index)
        elif tensor.is_narrow_float and tensor.size <= budgets[tensor.averaged]:
            small.add(index)
            budgets[tensor.averaged] -= tensor.size
    return small
