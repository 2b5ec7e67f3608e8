"""Free space on a home's disk: the minimum for rounds and imports, and the reserve file.

The reserve file holds space that is released when the disk is full, so that the owner can still
remove data or revoke a request.
"""

import errno
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from datasite.core.errors import DiskError

RESERVE_FILE = "reserve"
MIN_FREE_BYTES = 8 * 2**20  # twice the size at which SQLite checkpoints its write-ahead log
NO_SPACE_ERRORS = (errno.ENOSPC, errno.EDQUOT)
_RESERVE_BYTES = 2**20
_PROBE_BYTES = 2**18


def check_free_space(directory: Path) -> None:
    """Raise DiskError if the disk of `directory` has less than MIN_FREE_BYTES free."""
    if (free_bytes := shutil.disk_usage(directory).free) < MIN_FREE_BYTES:
        raise DiskError(
            f"The disk of {directory} has {_format_size(free_bytes)} free, and rounds need "
            f"{_format_size(MIN_FREE_BYTES)}. Free some space, or run `datasite data remove`."
        )


def check_import_fits(directory: Path, byte_count: int) -> None:
    """Raise DiskError unless rounds can still run after `byte_count` more bytes are stored."""
    required_bytes = byte_count + byte_count // 100 + 2 * MIN_FREE_BYTES  # 1% for SQLite's pages
    if (free_bytes := shutil.disk_usage(directory).free) < required_bytes:
        raise DiskError(
            f"The import needs {_format_size(required_bytes)} on the disk of {directory}, which "
            f"has {_format_size(free_bytes)} free. Nothing was changed. Free some space, or "
            "import fewer --columns."
        )


def write_probe_file(directory: Path) -> None:
    """Raise OSError if `directory` takes no more data. Unlike free space, this sees quotas."""
    with tempfile.TemporaryFile(dir=directory) as file:
        file.write(bytes(_PROBE_BYTES))


def release_reserve_if_full(directory: Path) -> None:
    try:
        write_probe_file(directory)
    except OSError as error:
        if error.errno in NO_SPACE_ERRORS:
            (directory / RESERVE_FILE).unlink(missing_ok=True)


def refill_reserve(directory: Path) -> None:
    """Grow the reserve file to its full size, or as far as the disk allows."""
    with suppress(OSError):
        descriptor = os.open(directory / RESERVE_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "ab", buffering=0) as file:
            # Random bytes, because a compressing file system stores zeros in no space.
            file.write(os.urandom(max(0, _RESERVE_BYTES - file.tell())))


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 2**20:,.1f} MiB"
