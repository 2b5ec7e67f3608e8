"""The rows of each dataset version: one immutable SQLite file in the home's `data` directory.

Rows never enter the site's database or its write-ahead log. So an import blocks no other write,
and erasing needs no free space. A file that the `datasets` table does not reference is erased.
Whoever reads or creates a file holds a shared lock on it, and whoever erases it an exclusive one.
"""

import os
import re
import secrets
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection, select

from datasite.core.errors import DatasiteError
from datasite.core.files import lock_path, make_private_directory, sync_path
from datasite.store.database import check_integrity, translate_errors
from datasite.store.schema import datasets

DIRECTORY = "data"
LOCK_TIMEOUT_SECONDS = 60
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.db")
_CHUNK_BYTES = 2**20
# Each column is in the format of `datasite.data.columns.pack_column`, split into chunks.
_CREATE_TABLE = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE chunks (id INTEGER PRIMARY KEY, mock BOOLEAN, column_key TEXT, data BLOB);
    CREATE INDEX chunks_by_column ON chunks (mock, column_key);
"""
_INSERT = "INSERT INTO chunks (mock, column_key, data) VALUES (?, ?, ?)"
_SELECT = "SELECT data FROM chunks WHERE mock = ? AND column_key = ? ORDER BY id"

type Segment = tuple[bool, str, bytes | memoryview]  # is_mock, column key, packed bytes


def get_directory(db: Connection) -> Path:
    """Return the data directory of the home whose database `db` is connected to."""
    return Path(str(db.engine.url.database)).with_name(DIRECTORY)


def get_referenced_paths(db: Connection) -> dict[str, Path]:
    """Return the file of each dataset, by the dataset's name."""
    query = select(datasets.c.name, datasets.c.file).where(datasets.c.file.is_not(None))
    directory, paths = get_directory(db), {}
    for dataset, file_name in db.execute(query):
        if not _FILE_NAME.fullmatch(str(file_name)):  # a restored database could name any path
            raise DatasiteError(f"The file name of {dataset!r} is damaged. Restore a backup.")
        paths[dataset] = directory / file_name
    return paths


@contextmanager
def create_file(directory: Path, segments: Iterable[Segment]) -> Iterator[str]:
    """Write a new file to disk and yield its name. The block must commit a reference to it."""
    make_private_directory(directory)
    path = directory / f"{secrets.token_hex(16)}.db"
    path.touch(0o600, exist_ok=False)
    rows = (
        (is_mock, column_key, memoryview(data)[start : start + _CHUNK_BYTES])
        for is_mock, column_key, data in segments
        for start in range(0, len(data), _CHUNK_BYTES)
    )
    with lock_path(path, LOCK_TIMEOUT_SECONDS, shared=True):
        try:
            with translate_errors("write", path), closing(sqlite3.connect(path)) as db:
                db.executescript(_CREATE_TABLE).executemany(_INSERT, rows)
                db.commit()
            for written in (path, directory, directory.parent):
                sync_path(written)
        except BaseException:
            _overwrite_and_unlink(path)
            raise
        yield path.name


@contextmanager
def _open_file(path: Path) -> Iterator[sqlite3.Connection]:
    if not path.exists():
        raise DatasiteError(f"{path} is missing. Add the dataset again, or restore a backup.")
    uri = f"{path.as_uri()}?immutable=1"
    with (
        lock_path(path, LOCK_TIMEOUT_SECONDS, shared=True),
        translate_errors("read", path),
        closing(sqlite3.connect(uri, uri=True)) as db,
    ):
        yield db


def read_chunks(path: Path, column_keys: Iterable[str], is_mock: bool) -> Iterator[bytes]:
    with _open_file(path) as db:
        for column_key in column_keys:
            yield from (data for (data,) in db.execute(_SELECT, (is_mock, column_key)))


def check_file(path: Path) -> None:
    """Read every page, and raise DatasiteError if the file is missing or damaged."""
    with _open_file(path) as db:
        check_integrity(db, path)
        db.execute(_SELECT, (False, ""))  # an empty file passes the integrity check


def erase_file(path: Path) -> None:
    """Erase an unreferenced file, once its readers have finished.

    Raises:
        TimeoutError: A reader still holds the file.
    """
    with suppress(FileNotFoundError), lock_path(path, LOCK_TIMEOUT_SECONDS):
        _overwrite_and_unlink(path)


def erase_orphans(directory: Path, get_referenced: Callable[[], Collection[Path]]) -> None:
    """Erase the files that a killed import or removal left. Files in use are skipped."""
    for path in {*directory.glob("*.db")}.difference(get_referenced()):
        with suppress(OSError), lock_path(path, timeout=0):
            # An import locks its file while it is still empty, and commits before it unlocks.
            is_orphan = path.stat().st_size and path not in get_referenced()
            if is_orphan and _FILE_NAME.fullmatch(path.name):
                _overwrite_and_unlink(path)


def _overwrite_and_unlink(path: Path) -> None:
    # Overwriting fails on a full copy-on-write file system, where it would have no effect anyway.
    with suppress(OSError), path.open("r+b", buffering=0) as file:
        stat = os.fstat(file.fileno())
        if stat.st_nlink == 1:  # a hard link, such as a snapshot's, keeps its content
            for start in range(0, stat.st_size, _CHUNK_BYTES):
                file.write(bytes(min(_CHUNK_BYTES, stat.st_size - start)))
            os.fsync(file.fileno())
    path.unlink()
    sync_path(path.parent)
