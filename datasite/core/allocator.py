"""Tunes glibc's allocator. Page faults would otherwise take a quarter of a large round."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_allocator(single_arena: bool = False) -> None:
    """Make glibc reuse freed memory. With `single_arena`, all threads share one heap."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
        if single_arena:
            mallopt(_M_ARENA_MAX, 1)
