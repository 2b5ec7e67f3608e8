"""Backup and restore: round trips, corrupt archives, full disks and interruptions."""

import json
import random
import resource
import signal
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import filelock
import pytest

from datasite.core.errors import DatasiteError
from datasite.operations import backup as operations_backup
from datasite.operations.backup import _verify_home, restore_backup
from datasite.store.home import DAEMON_LOCK, DATABASE, SETTINGS
from support.homes import (
    FORMAT_1,
    FORMAT_1_CREATION_TIME,
    copy_format_1_home,
    corrupt_page,
    run_sql,
    snapshot_directory,
)
from support.owner import read_column, run_owner_command, run_owner_json


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: FORMAT_1_CREATION_TIME)
    return copy_format_1_home(tmp_path)


@pytest.fixture
def backup(home, tmp_path):
    run_owner_command(home, "backup", tmp_path / "zurich.zip")
    return tmp_path / "zurich.zip"


def rewrite_archive(backup, changes, **options):
    with zipfile.ZipFile(backup) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | changes
    with zipfile.ZipFile(backup, "w", **options) as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(name, data)


def run_failing_restore(backup, target=None):
    before = snapshot_directory(backup.parent)
    output = run_owner_command(
        target or backup.parent / "new" / "home", "restore", backup, ok=False
    )
    assert snapshot_directory(backup.parent) == before
    return output


@contextmanager
def limit_file_size(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_restored_home_keeps_identity_data_and_permissions(home, backup, tmp_path):
    restored = tmp_path / "new"
    run_owner_command(restored, "restore", backup)
    assert all(path.stat().st_mode & 0o077 == 0 for path in [backup, restored, *restored.iterdir()])
    for command in ("card", "peers list", "researchers list", "data show heart"):
        assert run_owner_command(restored, *command.split()) == run_owner_command(
            home, *command.split()
        )
    assert (restored / SETTINGS).read_bytes() == (home / SETTINGS).read_bytes()
    run_owner_command(restored, "log", "--noted", run_owner_json(home, "log", "--verify")["hash"])


def test_restore_ends_open_requests_and_invites_and_is_audited(home, tmp_path):
    run_owner_command(home, "invite", "ada")
    run_owner_command(home, "backup", tmp_path / "b.zip")
    restored = tmp_path / "new"
    output = run_owner_command(restored, "restore", tmp_path / "b.zip")
    assert "2 open requests and 1 unused invite" in output and "bern and geneva" in output
    records = run_owner_json(restored, "requests", "list")
    assert sorted(request["status"] for request in records) == ["denied", "revoked"]
    for request in records:
        run_owner_command(restored, "requests", "approve", request["id"], "--yes", ok=False)
    assert [r["name"] for r in run_owner_json(restored, "researchers", "list")] == ["researcher"]
    events = [entry["event"] for entry in run_owner_json(restored, "log")]
    assert events[-4:-1] == ["site restored", "request revoked", "request denied"]


def test_corrupt_backup_is_rejected_or_restores_the_same_data(home, backup, tmp_path):
    original, rng = backup.read_bytes(), random.Random(0)
    header_offsets = [*range(300), *range(len(original) - 300, len(original))]
    rows = run_owner_command(home, "data", "show", "heart")
    for offset in [*rng.sample(header_offsets, 120), *rng.sample(range(len(original)), 20)]:
        backup.write_bytes(
            original[:offset] + bytes([original[offset] ^ 0x88]) + original[offset + 1 :]
        )
        try:
            restore_backup(backup, tmp_path / str(offset))
        except DatasiteError as error:
            assert "is damaged" in str(error) and not (tmp_path / str(offset)).exists()
        else:  # the byte is not significant, such as a member's timestamp
            assert offset in header_offsets
            assert run_owner_command(tmp_path / str(offset), "data", "show", "heart") == rows
    for length in (0, 10, len(original) // 2, len(original) - 1):
        backup.write_bytes(original[:length])
        assert "is damaged" in run_failing_restore(backup)


@pytest.mark.parametrize("name", ["backup.json", "identity.key", SETTINGS, DATABASE])
@pytest.mark.parametrize("data", [None, b"", b"[" * 100_000], ids=["missing", "empty", "invalid"])
def test_backup_with_invalid_member_is_rejected(backup, name, data):
    rewrite_archive(backup, {name: data})
    assert "is damaged" in run_failing_restore(backup)


@pytest.mark.parametrize("data", [None, b"", b"[" * 100_000], ids=["missing", "empty", "invalid"])
def test_backup_with_invalid_dataset_file_is_rejected(home, backup, data):
    [path] = (home / "data").iterdir()
    rewrite_archive(backup, {f"data/{path.name}": data})
    assert "is damaged" in run_failing_restore(backup)


def test_backup_cannot_reference_dataset_file_outside_home(home, backup):
    run_sql(home, "UPDATE datasets SET file = '../../outside.db'")
    rewrite_archive(
        backup, {DATABASE: (home / DATABASE).read_bytes(), "data/../../outside.db": b"x"}
    )
    assert "is damaged" in run_failing_restore(backup)


def test_format_1_backup_restores_its_rows(home, backup, tmp_path):
    """Format 1 has no dataset files: its database, of home format 1 or 2, holds the rows."""
    [path] = (home / "data").iterdir()
    manifest = {"format": 1, "site": "zurich", "identity": "", "made": FORMAT_1_CREATION_TIME}
    members = {DATABASE: (FORMAT_1 / "site" / DATABASE).read_bytes(), f"data/{path.name}": None}
    rewrite_archive(backup, members | {"backup.json": json.dumps(manifest)})
    run_owner_command(tmp_path / "new", "restore", backup)
    assert read_column(tmp_path / "new", "heart", "age") == list(range(40, 64))


def test_dataset_replaced_during_backup_is_saved_consistently(home, tmp_path, monkeypatch):
    (tmp_path / "new.csv").write_text("age\n" + "70\n" * 12)
    replacements = ["new.csv"]

    def replace_once(directory):
        if replacements:
            run_owner_command(home, "data", "add", "heart", tmp_path / replacements.pop(), "--yes")
        return _verify_home(directory)

    monkeypatch.setattr(operations_backup, "_verify_home", replace_once)
    run_owner_command(home, "backup", tmp_path / "b.zip")
    run_owner_command(tmp_path / "new", "restore", tmp_path / "b.zip")
    assert read_column(tmp_path / "new", "heart", "age") == [70] * 12


def test_compressed_backup_is_rejected(backup):
    rewrite_archive(backup, {}, compression=zipfile.ZIP_DEFLATED)
    assert "not stored as" in run_failing_restore(backup)


def test_backup_with_edited_audit_log_is_rejected(home, backup):
    run_sql(home, "DELETE FROM record WHERE number = 3")
    rewrite_archive(backup, {DATABASE: (home / DATABASE).read_bytes()})
    assert "entry 3 was removed" in run_failing_restore(backup)


def test_newer_backup_or_database_format_is_rejected(home, backup):
    original = backup.read_bytes()
    run_sql(home, "UPDATE alembic_version SET version_num = '999'")
    for change in (
        {"backup.json": json.dumps({"format": 3})},
        {DATABASE: (home / DATABASE).read_bytes()},
    ):
        backup.write_bytes(original)
        rewrite_archive(backup, change)
        assert "Upgrade Datasite" in run_failing_restore(backup)


def test_restore_ignores_unexpected_archive_members(backup, tmp_path):
    rewrite_archive(
        backup, {"../../escaped": b"x", str(tmp_path / "absolute"): b"x", "site.db-wal": b"x"}
    )
    before = snapshot_directory(tmp_path).keys()
    run_owner_command(tmp_path / "new", "restore", backup)
    names = ["", "identity.key", "tls.key", "tls.crt", SETTINGS, DATABASE, "reserve", "data"]
    names += [f"data/{path.name}" for path in (tmp_path / "zurich/data").iterdir()]
    assert snapshot_directory(tmp_path).keys() - before == {Path("new", name) for name in names}


def test_restore_never_overwrites_existing_files(home, backup, tmp_path):
    assert "Move that directory" in run_failing_restore(backup, home)
    assert "holds other files" in run_failing_restore(backup, tmp_path)
    with filelock.FileLock(home / DAEMON_LOCK):
        assert "A daemon is serving" in run_failing_restore(backup, home)


def test_interrupted_restore_can_be_repeated(backup, tmp_path):
    staging = tmp_path / "new" / ".unfinished-home-x"
    staging.mkdir(parents=True)
    (staging / DATABASE).write_bytes(b"half")
    (staging.parent / "identity.key").write_bytes(b"moved already")
    (staging.parent / "data").mkdir()
    (staging.parent / "data/moved.db").touch()
    run_owner_command(staging.parent, "restore", backup)
    assert not staging.exists() and "zurich" in run_owner_command(staging.parent, "card")


def test_full_disk_keeps_previous_backup_and_leaves_no_partial_home(home, backup, tmp_path):
    before = snapshot_directory(tmp_path)
    for size in (40_000, backup.stat().st_size - 100):  # too small for the snapshot; for the file
        with limit_file_size(size):
            output = run_owner_command(home, "backup", backup, ok=False)
        assert "disk" in output and snapshot_directory(tmp_path) == before
    with limit_file_size(40_000):
        output = run_failing_restore(backup)
    assert "disk" in output and "damaged" not in output


def test_interrupted_backup_leaves_no_copy_of_the_data(home, backup, tmp_path, monkeypatch):
    before = snapshot_directory(tmp_path)
    monkeypatch.setattr(
        operations_backup, "sync_path", lambda _: signal.raise_signal(signal.SIGTERM)
    )
    run_owner_command(home, "backup", backup, ok=False)
    assert snapshot_directory(tmp_path) == before


def test_backup_of_corrupt_home_keeps_previous_backup(home, backup):
    before = backup.read_bytes()
    corrupt_page(home)
    assert "Restore it from a backup" in run_owner_command(home, "backup", backup, ok=False)
    assert backup.read_bytes() == before


def test_backup_overwrites_only_a_backup_of_the_same_site(home, backup, tmp_path):
    run_owner_command(home, "backup", backup)
    run_owner_command(tmp_path / "bern", "init", "bern")
    (tmp_path / "heart.csv").write_text("age\n50\n")
    before = snapshot_directory(tmp_path)
    assert "no backup of this site" in run_owner_command(
        tmp_path / "bern", "backup", backup, ok=False
    )
    for path, expected in {
        tmp_path / "heart.csv": "no backup of this site",
        home / "copy.zip": "inside the home",
        tmp_path: "is a directory",
        tmp_path / "nowhere" / "copy.zip": "no directory",
    }.items():
        assert expected in run_owner_command(home, "backup", path, ok=False)
    assert snapshot_directory(tmp_path) == before


def test_full_disk_during_restore_is_not_reported_as_corruption(backup, monkeypatch):
    def verify_on_full_disk(directory):
        with limit_file_size(0):
            return _verify_home(directory)

    monkeypatch.setattr(operations_backup, "_verify_home", verify_on_full_disk)
    output = run_failing_restore(backup)
    assert "disk has room" in output and "damaged" not in output
