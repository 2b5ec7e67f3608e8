"""Vectors of integers modulo 2^32, 2^64 and 2^256.

A vector is a flat array of *lanes*. A narrow element is one unsigned lane, which wraps by itself.
A wide element is eight 32-bit limbs, lowest first, each in a signed 64-bit lane, so that thousands
of vectors can be added before one pass propagates the carries.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Bytes = bytes | bytearray | memoryview

LIMB_BITS = 32


@dataclass(frozen=True, eq=False)
class Ring:
    bits: int
    limbs: int
    lane: str
    wire: str

    @property
    def width(self) -> int:
        """The serialised size of one element, in bytes."""
        return self.bits // 8

    def zeros(self, count: int) -> Array:
        return np.zeros(count * self.limbs, self.lane)

    def slice_elements(self, lanes: Array, start: int, count: int) -> Array:
        """Return a view of `count` elements."""
        return lanes[start * self.limbs : (start + count) * self.limbs]

    def add(self, lanes: Array, packed: Bytes) -> None:
        np.add(lanes, np.frombuffer(packed, self.wire), out=lanes)

    def subtract(self, lanes: Array, packed: Bytes) -> None:
        np.subtract(lanes, np.frombuffer(packed, self.wire), out=lanes)

    def propagate_carries(self, lanes: Array) -> None:
        """Carry in place, until every limb is between 0 and 2^32."""
        if self.limbs > 1:
            limbs = lanes.reshape(-1, self.limbs).T
            for index in range(1, self.limbs):
                limbs[index] += limbs[index - 1] >> LIMB_BITS
            lanes &= 2**LIMB_BITS - 1

    def pack(self, lanes: Array) -> bytes:
        """Return the elements as little-endian integers."""
        self.propagate_carries(lanes)
        return lanes.astype(self.wire, copy=False).tobytes()

    def to_integers(self, lanes: Array) -> list[int]:
        """Return the elements as exact integers, in two's complement."""
        packed = self.pack(lanes)
        return [
            int.from_bytes(packed[start : start + self.width], "little", signed=True)
            for start in range(0, len(packed), self.width)
        ]


Z32 = Ring(32, limbs=1, lane="<u4", wire="<u4")
Z64 = Ring(64, limbs=1, lane="<u8", wire="<u8")
Z256 = Ring(256, limbs=8, lane="<i8", wire="<u4")
