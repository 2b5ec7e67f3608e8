"""User-only file permissions, atomic writes and file locks."""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

lazy import filelock

_MAX_POLL_SECONDS = 0.02


def make_private_directory(path: Path) -> None:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.stat().st_mode & 0o077:
        path.chmod(0o700)


def is_locked(path: Path) -> bool:
    """Whether a running process holds this lock file."""
    if not path.parent.is_dir():
        return False
    try:
        with filelock.FileLock(path, blocking=False, mode=0o600):
            return False
    except filelock.Timeout:
        return True


def sync_path(path: Path) -> None:
    """Flush a file's contents, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_private_file(path: Path, data: bytes) -> None:
    """Atomically replace `path` with a file that only the current user can read."""
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary_path, path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)


@contextmanager
def lock_path(path: Path, timeout: float, shared: bool = False) -> Iterator[None]:
    """Hold a lock on `path` against other threads and processes.

    Raises:
        TimeoutError: The lock was not free within `timeout` seconds.
    """
    operation = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
    descriptor = os.open(path, os.O_RDONLY)
    try:
        started = time.monotonic()
        while True:
            try:
                fcntl.flock(descriptor, operation)
                break
            except BlockingIOError:
                if (elapsed := time.monotonic() - started) >= timeout:
                    raise TimeoutError from None
                time.sleep(min(0.001 + elapsed / 10, _MAX_POLL_SECONDS))
        yield
    finally:
        os.close(descriptor)
