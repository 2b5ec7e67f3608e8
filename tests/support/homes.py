"""Helpers that copy, inspect and corrupt site homes."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

from datasite.store.home import DATABASE

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "home-1"
FORMAT_1_CREATION_TIME = 1_799_062_000.0


def copy_format_1_home(directory):
    return shutil.copytree(FORMAT_1 / "site", directory / "zurich")


def snapshot_directory(directory):
    """Every path under `directory`, with its mode and its bytes."""
    return {
        path.relative_to(directory): (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in [directory, *directory.rglob("*")]
    }


def run_sql(home, *statements):
    with contextlib.closing(sqlite3.connect(home / DATABASE, isolation_level=None)) as db:
        for statement in statements:
            db.execute(statement)


def corrupt_page(home):
    """Overwrite a table that opening a home does not read."""
    with contextlib.closing(sqlite3.connect(home / DATABASE)) as db:
        [(page,)] = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'rosters'")
        [(size,)] = db.execute("PRAGMA page_size")
    with (home / DATABASE).open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
