"""Rows leave the disk when they should, and no reader blocks a writer."""

import contextlib
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from datasite.core.errors import DatasiteError
from datasite.store import audit_log, database, dataset_files, datasets
from datasite.store.home import DATABASE, Home
from support.cluster import wait_until
from support.homes import copy_format_1_home
from support.owner import find_files_containing, read_column, run_owner_command, run_owner_json

MARKER = np.int64(0x1122334455667788)
# Stops `data add` at the named function, which runs once the rows are written.
PAUSED_IMPORT = """
import sys, time
from datasite.cli import main
from datasite.store import datasets
from datasite.services import imports
setattr(imports, sys.argv.pop(1), lambda *_: print("paused", flush=True) or time.sleep(600))
main()
"""


@pytest.fixture
def home(tmp_path):
    run_owner_command(tmp_path / "home", "init", "zurich")
    return tmp_path / "home"


@pytest.fixture
def marked_file(tmp_path):
    np.savez(tmp_path / "marked.npz", x=np.append(np.arange(5000), MARKER))
    return tmp_path / "marked.npz"


@contextlib.contextmanager
def pause_import(home, path, at="_end_requests"):
    """The import is killed when the block ends."""
    arguments = [at, "data", "add", "marked", path, "--yes", "--home", home]
    command = [sys.executable, "-c", PAUSED_IMPORT, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "paused\n" in process.stdout
            yield
        finally:
            process.kill()


def test_a_blocked_log_pipe_blocks_no_write(home, marked_file):
    with Home(home) as site, site.write() as db:
        for number in range(650):
            audit_log.append_entry(db, "researcher invited", name=f"researcher{number}")
    command = [sys.executable, "-m", "datasite", "log", "--json", "--home", home]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as reader:
        reader.stdout.read(1)
        run_owner_command(home, "data", "add", "marked", marked_file, "--yes")
        run_owner_command(home, "invite", "ada")
        with contextlib.closing(sqlite3.connect(home / DATABASE, timeout=0)) as db:
            assert db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone() == (0, 0, 0)
        assert reader.poll() is None
        reader.kill()


def test_an_open_read_transaction_neither_blocks_a_removal_nor_keeps_rows(home, marked_file):
    with Home(home) as site, site.read() as db:
        audit_log.verify_chain(db)
        run_owner_command(home, "data", "add", "marked", marked_file, "--yes")
        assert find_files_containing(home, MARKER.tobytes())
        assert "Removed" in run_owner_command(home, "data", "remove", "marked", "--yes")
        assert not find_files_containing(home, MARKER.tobytes())


def test_a_removal_does_not_say_removed_while_a_reader_holds_the_rows(
    home, marked_file, monkeypatch
):
    monkeypatch.setattr(dataset_files, "LOCK_TIMEOUT_SECONDS", 0.1)
    run_owner_command(home, "data", "add", "marked", marked_file, "--yes")
    with Home(home) as site, site.read() as db:
        chunks = datasets.read_packed_columns(db, "marked", ["x"], mock=False)
        next(chunks)
        output = run_owner_command(home, "data", "remove", "marked", "--yes", ok=False)
        assert "Removed" not in output and "the old rows are still in" in output
        assert MARKER.tobytes() in b"".join(chunks)
    assert run_owner_json(home, "data", "list") == []
    assert not find_files_containing(home, MARKER.tobytes())


def test_the_daemon_erases_the_rows_of_a_killed_import(federation, marked_file):
    home = federation.homes["a"]
    with pause_import(home, marked_file):
        assert "marked" not in [dataset["name"] for dataset in run_owner_json(home, "data", "list")]
        [path] = find_files_containing(home, MARKER.tobytes())
        assert path.parent.name == "data"
    wait_until(lambda: not path.exists())
    assert not find_files_containing(home, MARKER.tobytes())


def test_the_next_command_erases_the_old_rows_of_a_killed_replacement(home, marked_file, tmp_path):
    run_owner_command(home, "data", "add", "marked", marked_file, "--yes")
    np.savez(tmp_path / "new.npz", x=np.arange(20))
    with pause_import(home, tmp_path / "new.npz", at="_erase_rows"):
        assert find_files_containing(home, MARKER.tobytes())
    assert read_column(home, "marked", "x") == list(range(20))
    assert not find_files_containing(home, MARKER.tobytes())


def test_an_upgrade_that_was_interrupted_still_drops_the_rows_from_the_database(
    tmp_path, monkeypatch
):
    home, ages = copy_format_1_home(tmp_path), np.arange(40, 64).tobytes()
    with monkeypatch.context() as patch:
        patch.setattr(database.Database, "_vacuum", lambda _: sys.exit(1))
        run_owner_command(home, "data", "list", ok=False)
    assert home / DATABASE in find_files_containing(home, ages)
    run_owner_command(home, "data", "remove", "heart", "--yes")
    assert not find_files_containing(home, ages)


def test_no_write_starts_between_a_commit_and_the_end_of_its_checkpoint(home, monkeypatch):
    """That overlap is what SQLite's WAL-reset bug needs. SQLite's own lock ends at the commit."""
    transaction = database.Database._transaction
    committed, proceed = threading.Event(), threading.Event()

    @contextlib.contextmanager
    def pause_after_commit(self, *statements):
        with transaction(self, *statements) as db:
            yield db
        committed.set()
        assert proceed.wait(60)

    with Home(home) as first, Home(home) as second, ThreadPoolExecutor() as pool:
        monkeypatch.setattr(database.Database, "_transaction", pause_after_commit)
        monkeypatch.setattr(database, "_BUSY_TIMEOUT_SECONDS", 0.1)
        writing = pool.submit(first.database.write_probe)
        assert committed.wait(60)
        try:
            with pytest.raises(DatasiteError, match="Another command is writing"), second.write():
                pytest.fail("the second write started")
        finally:
            proceed.set()
        writing.result()
        second.database.write_probe()
