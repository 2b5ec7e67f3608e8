"""Backup and restore. A backup is a ZIP snapshot of a home's settings, identity and data.

A backup lacks what was spent or revoked after it was made. So a restore ends all its requests and
invites, and suspends each privacy budget until the owner sets it again. Both operations are atomic,
and a restore never overwrites a site.
"""

import json
import os
import shutil
import tempfile
import time
import zipfile
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import msgspec

from datasite.core.errors import DatasiteError, DiskError
from datasite.core.files import (
    is_locked,
    lock_path,
    make_private_directory,
    sync_path,
    write_private_file,
)
from datasite.core.settings import read_settings
from datasite.core.text import format_time
from datasite.policy import ledger
from datasite.store import audit_log, dataset_files, datasets, peers, requests, researchers, schema
from datasite.store.database import Database, NewerFormatError
from datasite.store.home import DAEMON_LOCK, DATABASE, SETTINGS, Home, build_home_atomically
from datasite.store.identity import IDENTITY_KEY, read_identity, renew_certificate

FORMAT = 2  # format 1 has no dataset files, as its database holds the rows
_MANIFEST = "backup.json"
_SMALL_FILES = (SETTINGS, IDENTITY_KEY)
_FILES = (*_SMALL_FILES, DATABASE)
_MAX_SMALL_BYTES = 2**20
_BLOCK_BYTES = 2**18
_RESTORED_REASON = "The site was restored from a backup. Submit the request again."
# What zipfile and json raise on bytes that they cannot read.
_PARSE_ERRORS = (zipfile.BadZipFile, EOFError, RuntimeError, ValueError, KeyError)


@dataclass(frozen=True)
class Manifest:
    format: int
    site: str
    identity: str
    made: float


@dataclass(frozen=True)
class RestoreReport:
    """Counts of what a restore ended, and names of what it restored, for the owner to review."""

    manifest: Manifest
    requests: int
    invites: int
    researchers: list[str]
    partners: list[str]
    datasets: list[str]
    budgets: list[str]


def create_backup(home: Home, file: Path) -> Path:
    """Write a backup of `home` to `file`, verified as in a restore. Return the absolute path."""
    file = file.expanduser().resolve()
    _check_destination(home, file)
    identity = home.card.identity.hex()
    with (
        tempfile.TemporaryDirectory(prefix=".unfinished-backup-", dir=file.parent) as temporary,
        ExitStack() as locks,
    ):
        directory, created = Path(temporary), time.time()
        for file_name in _SMALL_FILES:
            write_private_file(directory / file_name, (home.path / file_name).read_bytes())
        try:
            data_paths = _take_snapshot(home, directory, locks)
        except DiskError:
            raise DatasiteError(
                f"No backup was made. Check that the disk of {file.parent} can be written to, and "
                f"has room for {home.path} and a second copy of {DATABASE}."
            ) from None
        except DatasiteError as error:
            problem = str(error).replace(temporary, str(home.path))
            raise DatasiteError(f"No backup was made. {problem}") from None
        manifest = Manifest(FORMAT, home.name, identity, created)
        (archive_path := directory / "archive.zip").touch(0o600)
        with zipfile.ZipFile(archive_path, "w") as archive:
            archive.writestr(_MANIFEST, json.dumps(asdict(manifest), indent=2))
            (directory / DATABASE).chmod(0o600)
            members = {member: directory / member for member in _FILES}
            members |= {str(path.relative_to(home.path)): path for path in data_paths}
            for member, path in members.items():
                entry = zipfile.ZipInfo.from_file(path, member, strict_timestamps=False)
                with path.open("rb") as source, archive.open(entry, "w") as destination:
                    # ZipFile.write would copy only 8 KiB at a time.
                    shutil.copyfileobj(source, destination, _BLOCK_BYTES)
        sync_path(archive_path)
        archive_path.replace(file)
    sync_path(file.parent)
    return file


def _take_snapshot(home: Home, directory: Path, locks: ExitStack) -> list[Path]:
    """Copy the database to `directory`. Return its dataset files, checked and held by `locks`."""
    while True:
        (directory / DATABASE).unlink(missing_ok=True)
        home.database.copy_to(directory / DATABASE)
        paths = [home.path / path.relative_to(directory) for path in _verify_home(directory)]
        for path in paths:
            with suppress(FileNotFoundError):
                locks.enter_context(
                    lock_path(path, dataset_files.LOCK_TIMEOUT_SECONDS, shared=True)
                )
        with home.read() as db:
            # A dataset that was replaced since the copy may have been erased before its lock.
            if {*paths} <= {*dataset_files.get_referenced_paths(db).values()}:
                break
    for path in paths:
        dataset_files.check_file(path)
    return paths


def _check_destination(home: Home, file: Path) -> None:
    if file.is_relative_to(home.path):
        raise DatasiteError("A backup inside the home would be lost with it. Choose another path.")
    if file.is_dir():
        raise DatasiteError(f"{file} is a directory. Name a file, such as {file / 'site.zip'}.")
    if not file.parent.is_dir():
        raise DatasiteError(f"There is no directory {file.parent}. Create it first.")
    if not os.access(file.parent, os.W_OK):
        raise DatasiteError(f"This user cannot write to {file.parent}. Choose another directory.")
    if file.exists() and not _is_backup_of(home, file):
        raise DatasiteError(f"{file} exists, and is no backup of this site. Choose another name.")


def _is_backup_of(home: Home, file: Path) -> bool:
    if not file.is_file():
        return False
    try:
        with zipfile.ZipFile(file) as archive:
            return _read_manifest(archive).identity == home.card.identity.hex()
    except (*_PARSE_ERRORS, DatasiteError):
        return False


def restore_backup(file: Path, path: Path) -> RestoreReport:
    """Restore `file` to the new or empty directory `path`, which is unchanged on error."""
    file, path = file.expanduser(), path.expanduser().resolve()
    if (path / DAEMON_LOCK).exists() and is_locked(path / DAEMON_LOCK):
        raise DatasiteError(f"A daemon is serving {path}. Stop it, and move that directory.")
    if (path / DATABASE).exists():
        raise DatasiteError(
            f"{path} holds a site, and a restore never overwrites one. Move that directory, or "
            "choose another --home."
        )
    with file.open("rb") as stream, build_home_atomically(path) as directory:
        try:
            with zipfile.ZipFile(stream) as archive:
                manifest = _extract_backup(archive, directory)
        except DiskError:
            raise
        except NewerFormatError:
            raise DatasiteError(
                f"{file} is from a newer Datasite than this one. Nothing was changed. "
                "Upgrade Datasite."
            ) from None
        except (*_PARSE_ERRORS, DatasiteError) as error:
            problem = str(error).replace(f"{directory}/", "").split(". ")[0].rstrip(".")
            raise DatasiteError(
                f"{file} is damaged, or is no backup ({problem[:200]}). Nothing was changed. "
                "Try another copy, or an earlier backup."
            ) from None
        with Home(directory) as home:
            report = _end_requests_and_invites(home, manifest)
            # Researchers reject a certificate that is older than one they have already seen.
            renew_certificate(home)
        return report


def _read_manifest(archive: zipfile.ZipFile) -> Manifest:
    with _open_member(archive, _MANIFEST) as member:
        fields = json.loads(member.read(_MAX_SMALL_BYTES))
    if isinstance(fields, dict) and type(fields.get("format")) is int and fields["format"] > FORMAT:
        raise NewerFormatError
    manifest = msgspec.convert(fields, Manifest)
    if not 0 < manifest.made < 2**35:
        raise ValueError("the manifest has no valid date")
    return manifest


def _open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    member = archive.getinfo(name)
    # Reject compression, so that no member can be larger than the archive.
    if member.compress_type != zipfile.ZIP_STORED or member.header_offset < 0:
        raise ValueError(f"{name} is not stored as `datasite backup` stores it")
    if not name.endswith(".db") and member.file_size > _MAX_SMALL_BYTES:
        raise ValueError(f"{name} is too large")
    return archive.open(member)


def _extract_backup(archive: zipfile.ZipFile, directory: Path) -> Manifest:
    """Extract and verify a backup, ignoring the archive's own paths and file modes.

    zipfile checks the CRC of each member.
    """
    manifest = _read_manifest(archive)
    for name in _FILES:
        _extract_member(archive, name, directory)
    make_private_directory(directory / dataset_files.DIRECTORY)
    for path in _verify_home(directory):
        if not path.exists():  # the migration of an older database has already written it
            _extract_member(archive, str(path.relative_to(directory)), directory)
        dataset_files.check_file(path)
    return manifest


def _extract_member(archive: zipfile.ZipFile, name: str, directory: Path) -> None:
    (directory / name).touch(0o600)
    with _open_member(archive, name) as member, (directory / name).open("wb") as destination:
        shutil.copyfileobj(member, destination, _BLOCK_BYTES)
    sync_path(directory / name)


def _verify_home(directory: Path) -> list[Path]:
    """Upgrade and verify the home copied to `directory`. Return its dataset file paths."""
    with closing(Database(directory / DATABASE)) as database:
        database.upgrade()
        database.check()
        with database.read() as db:
            if not audit_log.verify_chain(db)[0]:
                raise DatasiteError("Its database is empty.")
            data_paths = list(dataset_files.get_referenced_paths(db).values())
    read_settings(directory / SETTINGS)
    read_identity(directory)
    return data_paths


def _end_requests_and_invites(home: Home, manifest: Manifest) -> RestoreReport:
    with home.write() as db:
        audit_log.append_entry(db, "site restored", backup=format_time(manifest.made))
        budgets = ledger.close_after_restore(db, manifest.made)
        # Include pending requests: they may have been approved or denied after the backup.
        live = requests.select_live(db)
        requests.end_requests(db, live, _RESTORED_REASON)
        db.execute(schema.invites.delete().where(schema.invites.c.expires <= time.time()))
        return RestoreReport(
            manifest,
            requests=sum(not record.all_answered for record in live),
            invites=db.execute(schema.invites.delete()).rowcount,
            researchers=[researcher["name"] for researcher in researchers.list_researchers(db)],
            partners=list(peers.get_pinned(db)),
            datasets=datasets.list_names(db),
            budgets=budgets,
        )
