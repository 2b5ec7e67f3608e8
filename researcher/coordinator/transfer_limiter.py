"""Limits concurrent transfers of a large model, so that buffers do not grow with the site count.

The limit helps only while transfers keep the coordinator busy, so it rises after an idle interval.
"""

import asyncio
from typing import Self

_MAX_BYTES_IN_FLIGHT = 2**20
_MIN_CONCURRENCY = 2
_IDLE_INTERVAL_SECONDS = 0.025


class TransferLimiter:
    def __init__(self, byte_count: int, site_count: int) -> None:
        """`byte_count` is the size of the transfer to or from each site."""
        self._concurrency = max(_MIN_CONCURRENCY, _MAX_BYTES_IN_FLIGHT // max(byte_count, 1))
        self._site_count = site_count
        self.semaphore = asyncio.Semaphore(self._concurrency)
        self.chunk_count = 0  # callers increment this for each chunk transferred
        self._timer: asyncio.TimerHandle | None = None

    def _schedule_idle_check(self) -> None:
        if self._concurrency < self._site_count:
            self._timer = asyncio.get_running_loop().call_later(
                _IDLE_INTERVAL_SECONDS, self._raise_limit_if_idle, self.chunk_count
            )

    def _raise_limit_if_idle(self, previous_chunk_count: int) -> None:
        if self.chunk_count == previous_chunk_count:
            # No chunk at all implies high latency, where a limit would only add delay.
            increment = self._concurrency if self.chunk_count else self._site_count
            for _ in range(increment):
                self.semaphore.release()
            self._concurrency += increment
        self._schedule_idle_check()

    def __enter__(self) -> Self:
        self._schedule_idle_check()
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
