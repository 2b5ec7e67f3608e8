"""The progress bar of a run, with the latest metric or the sites that a round is waiting for."""

import sys
import threading
from typing import Any

from tqdm import tqdm

_BAR_FORMAT = "{desc} {bar} {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"


class _Bar(tqdm):  # type: ignore[type-arg]
    # tqdm's default lock is a multiprocessing semaphore, which starts a resource tracker process.
    _lock = threading.RLock()


class Progress:
    def __init__(self, enabled: bool = True) -> None:
        self._enabled, self._awaited = enabled, ""
        self._bar: Any = None

    def update_bar(self, title: str, completed: int, total: int, status: str = "") -> None:
        if self._enabled and self._bar is None:
            is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
            self._bar = _Bar(
                desc=title,
                total=total,
                initial=completed,
                bar_format=_BAR_FORMAT,
                ncols=None if sys.stderr.isatty() else 100,
                mininterval=0.1 if is_interactive else 10,  # seconds; keeps a log file short
                miniters=0,
            )
        self._awaited = ""
        if self._bar is not None:
            self._bar.total = total
            self._bar.set_description_str(title, refresh=False)
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(completed - self._bar.n)

    def show_waiting(self, awaited: str) -> None:
        """Show which sites a round is waiting for. Without a bar, print a line on each change."""
        if not awaited:  # between two attempts
            return
        if self._bar is not None:
            # Replace the status text, because a narrow terminal cannot fit both.
            self._bar.set_postfix_str(f"waiting for {awaited}", refresh=awaited != self._awaited)
            self._bar.update(0)
        elif self._enabled and awaited != self._awaited:
            print(f"Waiting for {awaited}.", file=sys.stderr)
        self._awaited = awaited

    def print_notice(self, message: str) -> None:
        """Print `message` to stderr, even if the bar is disabled."""
        _Bar.write(message, sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
