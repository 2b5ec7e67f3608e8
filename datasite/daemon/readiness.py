"""Checks that a site can complete a round, before it reports that it is ready.

A failure after the round has started costs every partner a retry.
"""

import asyncio
import time

from datasite.core.errors import DatasiteError, DiskError, UnavailableError
from datasite.core.logs import RateLimitedLog
from datasite.store import disk
from datasite.store.home import Home

_PROBE_INTERVAL_SECONDS = 10


class Readiness:
    def __init__(self, home: Home) -> None:
        self._home, self._log = home, RateLimitedLog()
        self._next_probe_time = 0.0

    async def check_site(self) -> None:
        """Raise DiskError or UnavailableError if the disk or settings would fail a round."""
        disk.check_free_space(self._home.path)
        if time.monotonic() >= self._next_probe_time:
            await asyncio.to_thread(self._home.check_writable)
            disk.refill_reserve(self._home.path)
            self._next_probe_time = time.monotonic() + _PROBE_INTERVAL_SECONDS
        try:
            _ = self._home.settings
        except (DatasiteError, OSError) as error:
            self._log.warn(str(error))
            raise UnavailableError(
                "its settings are invalid. Ask its owner to correct them."
            ) from None

    def report_disk_error(self, error: DiskError | OSError) -> UnavailableError:
        """Log `error`, probe the disk before the next round, and return the researcher's error."""
        self._log.warn(str(error))
        self._next_probe_time = 0.0
        return UnavailableError(
            "its disk is full or failing. Ask its owner to run `datasite status`."
        )
