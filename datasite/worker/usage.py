"""Monitors a worker from outside, for resource usage that kernel limits do not cover."""

import contextlib
import itertools
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from datasite.core.settings import Settings, gigabytes_to_bytes
from datasite_proto.v1.request_pb2 import Failure

MAX_SCRATCH_FILES = 10_000
MAX_THREADS = 2048
MAX_UNMEASURED_FILES = 8
_POLLS_PER_MAPS_READ = 10  # reading torch's thousands of mappings takes milliseconds
_DELETED = " (deleted)"
_SCRATCH, _SHARED_MEMORY = "scratch", f"/dev/zero{_DELETED}"


class UsageMonitor:
    def __init__(self, pid: int, scratch: Path, settings: Settings) -> None:
        """Record the baseline. Call before the job starts, so inherited memory is not counted."""
        self._process, self._scratch = Path(f"/proc/{pid}"), scratch.resolve()
        self._scratch_limit = max(gigabytes_to_bytes(settings.job_scratch_gb), 1)
        self._polls = itertools.count(1)
        self._mapped: dict[str, dict[int, int]] = {_SCRATCH: {}, _SHARED_MEMORY: {}}
        inherited = self._read_status().get("VmData", 0) * 1024
        self._memory_limit = inherited + gigabytes_to_bytes(settings.job_memory_gb)

    def find_exceeded_limit(self) -> Failure | None:
        """Return the failure for the limit that the worker has exceeded, if any."""
        status, poll_count = self._read_status(), next(self._polls)
        if status and "VmData" not in status:  # the main thread has exited
            return Failure(reason=Failure.CRASHED)
        # The kernel's limit misses pages that were filled and then made read-only.
        used_bytes = sum(status.get(part, 0) for part in ("RssAnon", "VmSwap", "VmPTE")) * 1024
        if not poll_count % _POLLS_PER_MAPS_READ:
            self._mapped = self._measure_deleted_mappings()
        mapped = self._mapped
        used_bytes += sum(mapped[_SHARED_MEMORY].values())  # only GPU jobs can create these
        if used_bytes > self._memory_limit or status.get("Threads", 0) > MAX_THREADS:
            return Failure(reason=Failure.OUT_OF_MEMORY)
        if self.is_scratch_full(mapped[_SCRATCH]):
            return Failure(reason=Failure.OUT_OF_SPACE)
        return None

    def has_exited(self) -> bool:
        """Whether the worker has released its memory, which happens only on exit."""
        return "VmData" not in self._read_status()

    def is_scratch_full(self, mapped: dict[int, int] | None = None) -> bool:
        """Whether a scratch limit is reached. Deleted files count while they are open or mapped."""
        try:
            files = list(itertools.islice(self._iter_files(), MAX_SCRATCH_FILES + 1))
        except OSError:  # an unreadable directory could have any size
            return True
        sizes = {file.st_ino: file.st_size for file in (*files, *self._iter_open_deleted_files())}
        mapped = mapped or {}
        return (
            len(files) > MAX_SCRATCH_FILES
            or len(mapped.keys() - sizes.keys()) > MAX_UNMEASURED_FILES
            or sum((mapped | sizes).values()) >= self._scratch_limit
        )

    def _iter_files(self) -> Iterator[os.stat_result]:
        directories = [str(self._scratch)]
        while directories:
            with _suppress_missing(), os.scandir(directories.pop()) as entries:
                for entry in entries:
                    with _suppress_missing():
                        yield entry.stat(follow_symlinks=False)
                        if entry.is_dir(follow_symlinks=False):
                            directories.append(entry.path)

    def _iter_open_deleted_files(self) -> Iterator[os.stat_result]:
        with contextlib.suppress(OSError), os.scandir(f"{self._process}/fd") as entries:
            for entry in entries:
                try:
                    if self._is_deleted_scratch(os.readlink(entry.path)):
                        yield entry.stat()
                except OSError:  # closed concurrently
                    continue

    def _measure_deleted_mappings(self) -> dict[str, dict[int, int]]:
        """Return a lower bound on each size, by kind and inode. The exact size requires root."""
        kinds: dict[str, dict[int, int]] = {_SCRATCH: {}, _SHARED_MEMORY: {}}
        for line in self._read_proc_file("maps").split("\n"):
            if line.endswith(_DELETED):
                span, _, offset, _, inode, path = line.split(maxsplit=5)
                sizes = kinds.get(_SCRATCH if self._is_deleted_scratch(path) else path)
                if sizes is not None:
                    start, end = (int(address, 16) for address in span.split("-"))
                    end_offset = int(offset, 16) + end - start
                    sizes[int(inode)] = max(end_offset, sizes.get(int(inode), 0))
        return kinds

    def _is_deleted_scratch(self, path: str) -> bool:
        return path.startswith(f"{self._scratch}/") and path.endswith(_DELETED)

    def _read_status(self) -> dict[str, int]:
        fields = re.findall(r"\n(\w+):\s+(\d+)", self._read_proc_file("status"))
        return {name: int(value) for name, value in fields}

    def _read_proc_file(self, name: str) -> str:
        try:
            return os.fsdecode((self._process / name).read_bytes())
        except OSError:  # the worker has ended, or this is not Linux
            return ""


def _suppress_missing() -> contextlib.suppress:
    return contextlib.suppress(FileNotFoundError, NotADirectoryError)


def remove_scratch(scratch: Path) -> None:
    """Remove an unused scratch directory, regardless of its depth and permissions."""
    directories = [scratch]
    while directories:
        directory = directories.pop()
        with contextlib.suppress(OSError):  # the remainder is removed at the next daemon start
            for entry in list(os.scandir(directory)):
                if entry.is_dir(follow_symlinks=False):
                    os.chmod(entry.path, 0o700)
                    # Move it to the top level, so that no path exceeds PATH_MAX.
                    directories.append(Path(entry.path).rename(scratch / secrets.token_hex(16)))
                else:
                    os.unlink(entry.path)
            if directory != scratch:
                directory.rmdir()
    with contextlib.suppress(OSError):
        scratch.rmdir()
