"""Shared memory that passes contiguous tensors between a daemon and its worker.

Both sides use reads and writes instead of mmap, so neither can cause a fault in the other.
"""

import ctypes
import fcntl
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from datasite.data.columns import get_raw_bytes
from datasite_crypto import Array, Tensor

_BATCH_BYTES, _BATCH_BUFFERS = 2**20, 1024
# Kernel ABI values. CPython builds for an old glibc, such as conda-forge's, omit them from `os`
# and `fcntl`, along with `os.memfd_create`.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4
_LIBC = ctypes.CDLL(None, use_errno=True)


def create_shared_file(size: int | None = None) -> int:
    """Return the descriptor of an anonymous file. If `size` is given, the size is sealed."""
    if sys.platform != "linux":
        with tempfile.TemporaryFile() as file:
            file.truncate(size or 0)
            return os.dup(file.fileno())
    descriptor: int = _LIBC.memfd_create(b"datasite", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memfd_create")
    if size is not None:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_GROW | _F_SEAL_SHRINK)
    return descriptor


def write_buffers(descriptor: int, buffers: Iterable[bytes | memoryview], offset: int = 0) -> None:
    _transfer(os.pwritev, descriptor, buffers, offset)


def allocate_arrays(tensors: Sequence[Tensor]) -> list[Array]:
    return [np.empty(tensor.shape, tensor.dtype) for tensor in tensors]


def read_arrays(descriptor: int, arrays: list[Array]) -> list[Array]:
    _transfer(os.preadv, descriptor, map(get_raw_bytes, arrays), 0)
    return arrays


def _transfer(
    syscall: Callable[[int, list[memoryview], int], int],
    descriptor: int,
    buffers: Iterable[bytes | memoryview],
    offset: int,
) -> None:
    for batch in _iter_batches(buffers):
        transferred = syscall(descriptor, batch, offset)
        for buffer in batch:
            consumed = min(transferred, len(buffer))
            transferred -= consumed
            offset, remaining = offset + consumed, buffer[consumed:]
            while remaining:  # one call transfers at most 2 GiB
                if not (size := syscall(descriptor, [remaining], offset)):
                    raise EOFError("the shared memory is shorter than its layout")
                remaining, offset = remaining[size:], offset + size


def _iter_batches(buffers: Iterable[bytes | memoryview]) -> Iterator[list[memoryview]]:
    batch: list[memoryview] = []
    size = 0
    for buffer in buffers:
        batch.append(memoryview(buffer))
        size += len(buffer)
        if size >= _BATCH_BYTES or len(batch) == _BATCH_BUFFERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def frame_message(data: bytes) -> bytes:
    """Prefix `data` with its length, for transmission over a pipe."""
    return len(data).to_bytes(4, "little") + data
