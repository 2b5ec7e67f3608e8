"""Schedules the site's worker slots among studies, fairly between researchers.

A study keeps its worker between rounds until another study needs the slot.
"""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import Protocol

from datasite.core.errors import DatasiteError


class SlotHolder(Protocol):
    researcher: str

    def release_worker(self) -> None: ...


class WorkerSlots:
    def __init__(self, limit: Callable[[], int]) -> None:
        self._read_limit, self._limit = limit, limit()
        self._assigned: dict[SlotHolder, int] = {}  # slot indices, least recently used first
        self._busy: set[SlotHolder] = set()
        self._queue: dict[SlotHolder, asyncio.Future[None]] = {}
        self._grant_counter = itertools.count(1)
        self._last_grant: Counter[str] = Counter()

    @contextlib.asynccontextmanager
    async def acquire_slot(self, holder: SlotHolder) -> AsyncIterator[int]:
        """Wait for a slot and hold it for one round. Yield its index, which selects the GPU."""
        self._queue[holder] = granted = asyncio.get_running_loop().create_future()
        try:
            self._grant_slots()
            await asyncio.shield(granted)
            yield self._assigned[holder]
        finally:
            self._queue.pop(holder, None)
            self._busy.discard(holder)
            self._grant_slots()

    def release_slot(self, holder: SlotHolder) -> None:
        self._assigned.pop(holder, None)

    def _grant_slots(self) -> None:
        if not self._queue:
            return
        # If the settings are invalid, keep the previous limit so that queued studies still run.
        with contextlib.suppress(DatasiteError, OSError):
            self._limit = self._read_limit()
        limit = self._limit
        while self._queue and len(self._busy) < limit:
            # Round-robin over researchers, regardless of how many studies each has.
            running = Counter(holder.researcher for holder in self._busy)
            holder = min(
                self._queue, key=lambda h: (running[h.researcher], self._last_grant[h.researcher])
            )
            index = self._assigned.pop(holder, None)
            idle = [other for other in self._assigned if other not in self._busy]
            for other in idle[: max(0, len(self._assigned) + 1 - limit)]:
                other.release_worker()
                del self._assigned[other]
            if index is None:
                index = min({*range(len(self._assigned) + 1)} - {*self._assigned.values()})
            self._assigned[holder] = index
            self._busy.add(holder)
            self._last_grant[holder.researcher] = next(self._grant_counter)
            self._queue.pop(holder).set_result(None)
