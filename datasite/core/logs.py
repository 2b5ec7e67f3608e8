"""Logging for long-running processes, with rate limits on remotely triggered warnings."""

import logging
import time

_WINDOW_SECONDS = 60
_MAX_WARNINGS_PER_WINDOW = 20

log = logging.getLogger("datasite")


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)


class RateLimitedLog:
    """Logs each distinct warning at most once a minute, and caps the total per minute."""

    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}

    def warn(self, text: str) -> None:
        now = time.monotonic()
        self._logged_at = {
            message: logged
            for message, logged in self._logged_at.items()
            if now - logged < _WINDOW_SECONDS
        }
        if text not in self._logged_at and len(self._logged_at) < _MAX_WARNINGS_PER_WINDOW:
            self._logged_at[text] = now
            log.warning("%s", text)
