"""Pseudorandom masks that two sites derive from a shared key, so they are never transmitted."""

import secrets
from collections.abc import Iterable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from datasite_crypto.fixed import BLOCK_BYTES
from datasite_crypto.rings import Array, Ring

_ZEROS = memoryview(bytes(BLOCK_BYTES))
# GCM's keystream is CTR's from counter 2, and OpenSSL generates it over twice as fast.
_MODE = modes.GCM(bytes(12))


class Masks:
    """AES-256-CTR keystreams, each added or subtracted. No keystream position is reused."""

    def __init__(self, keys: Iterable[tuple[bytes, int]]) -> None:
        """Initialise from (key, sign) pairs. Each key masks only one sum, so the nonce is 0."""
        self._streams = [
            (
                Cipher(algorithms.AES256(key), _MODE).encryptor().update_into,
                np.add if sign > 0 else np.subtract,
            )
            for key, sign in keys
        ]
        self._keystream = np.empty(BLOCK_BYTES + 15, np.uint8).data

    @classmethod
    def random(cls) -> Masks:
        """Return a mask from a random key, which no other mask cancels."""
        return cls([(secrets.token_bytes(32), 1)])

    def apply(self, ring: Ring, lanes: Array) -> None:
        block_size = BLOCK_BYTES // ring.width
        for start in range(0, lanes.size // ring.limbs, block_size):
            block = ring.slice_elements(lanes, start, block_size)
            size = block.size // ring.limbs * ring.width
            zeros, mask = _ZEROS[:size], np.frombuffer(self._keystream[:size], ring.wire)
            for encrypt_into, combine in self._streams:
                encrypt_into(zeros, self._keystream)
                combine(block, mask, block)
