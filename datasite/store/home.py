"""A site's home: the private directory with its settings, keys, database and data."""

import os
import random
import shutil
import socket
import tempfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sqlalchemy import select
lazy from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from datasite.core.errors import DatasiteError, DiskError
from datasite.core.files import make_private_directory, sync_path, write_private_file
from datasite.core.settings import (
    Settings,
    is_loopback,
    parse_settings,
    read_settings,
    split_address,
)
from datasite.core.text import check_name
from datasite.store import audit_log, dataset_files, disk, schema
from datasite.store.database import Database
lazy from datasite.store.identity import generate_key_files, read_identity
lazy from datasite_proto.v1.site_pb2 import Card

SETTINGS, DATABASE, DAEMON_LOCK, CLUSTER = "settings.toml", "site.db", "daemon.lock", "cluster"
_STAGING_PREFIX = ".unfinished-home-"
_PORTS = range(20_000, 32_000)  # below the ephemeral port range


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        if not (self.path / DATABASE).is_file():
            raise DatasiteError(
                f"There is no site at {self.path}. Make one with `datasite init NAME`, "
                "or point --home at yours."
            )
        if os.geteuid() == 0 != (owner_uid := (self.path / DATABASE).stat().st_uid):
            raise DatasiteError(
                f"{self.path} belongs to another user, whose daemon could not use the files that "
                f"root made there. Put `sudo -u '#{owner_uid}'` before this command."
            )
        disk.release_reserve_if_full(self.path)
        self.database = Database(self.path / DATABASE)
        self.database.upgrade()
        make_private_directory(self.path)
        self.read, self.write = self.database.read, self.database.write
        with self.read() as db:
            self.name: str = db.execute(select(schema.site.c.name)).scalar_one()
        self._settings: tuple[object, Settings] | None = None
        self.erase_orphans()

    @classmethod
    def create(
        cls, path: Path, name: str, address: str = "", listen: str = "", **overrides: Any
    ) -> Home:
        """Create a home at `path` for the site `name`. `overrides` replace default settings."""
        check_name(name, "site")
        address = address or listen or find_free_address()
        if not listen:
            listen = address if is_loopback(address) else f"[::]:{split_address(address)[1]}"
        settings = parse_settings({"address": address, "listen": listen, **overrides})
        files = {SETTINGS: settings.to_toml().encode(), **generate_key_files(), DATABASE: b""}
        with build_home_atomically(path) as staging:
            for file, data in files.items():
                write_private_file(staging / file, data)
            with closing(Database(staging / DATABASE)) as database:
                database.upgrade()
                with database.write() as db:
                    db.execute(schema.site.insert().values(name=name, record_head=""))
                    audit_log.append_entry(db, "site created", name=name)
        return cls(path)

    @property
    def settings(self) -> Settings:
        """The current settings, reloaded whenever the file changes."""
        path = self.path / SETTINGS
        stat = path.stat()
        file_version = (stat.st_mtime_ns, stat.st_size, stat.st_ino)
        if self._settings is None or self._settings[0] != file_version:
            self._settings = file_version, read_settings(path)
        return self._settings[1]

    @cached_property
    def identity(self) -> Ed25519PrivateKey:
        return read_identity(self.path)

    @cached_property
    def card(self) -> Card:
        return Card(name=self.name, identity=self.identity.public_key().public_bytes_raw())

    def erase_orphans(self) -> None:
        """Erase dataset files that no dataset references. Errors are left to the next call."""

        def get_referenced() -> Collection[Path]:
            with self.read() as db:
                return dataset_files.get_referenced_paths(db).values()

        with suppress(DatasiteError):
            dataset_files.erase_orphans(self.path / dataset_files.DIRECTORY, get_referenced)

    def check_writable(self) -> None:
        """Raise DiskError unless the disk can take a round's writes."""
        disk.check_free_space(self.path)
        try:
            disk.write_probe_file(self.path)
        except OSError as error:
            raise DiskError(
                f"Cannot write to {self.path}: {error.strerror}. Check its disk and quota."
            ) from None
        self.database.write_probe()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()
        disk.refill_reserve(self.path)


@contextmanager
def build_home_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging directory whose files are moved to `path` only if the block succeeds."""
    path = path.expanduser().resolve()
    entry_names = {entry.name for entry in path.iterdir()} if path.exists() else set()
    interrupted = [path / name for name in entry_names if name.startswith(_STAGING_PREFIX)]
    if DATABASE in entry_names:
        raise DatasiteError(f"{path} already holds a site. Use it, or choose another --home.")
    if entry_names - {CLUSTER, "lost+found"} and not interrupted:
        raise DatasiteError(f"{path} holds other files. Choose a new or empty --home.")
    created = [directory for directory in (path, *path.parents) if not directory.exists()]
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=path) as staging:
            yield Path(staging)
            make_private_directory(path)
            for stale in interrupted:
                shutil.rmtree(stale)
                shutil.rmtree(path / dataset_files.DIRECTORY, ignore_errors=True)
            # Move the database last, so that an interrupted command can be run again.
            for file in sorted(Path(staging).iterdir(), key=lambda file: file.name == DATABASE):
                sync_path(file)
                file.replace(path / file.name)
        sync_path(path)
    except BaseException:
        with suppress(OSError):
            for directory in created:
                directory.rmdir()
        raise


def find_free_address(excluded: Collection[str] = ()) -> str:
    for port in random.SystemRandom().sample(_PORTS, 200):
        if (address := f"127.0.0.1:{port}") not in excluded and not get_bind_error(address):
            return address
    raise DatasiteError("No port is free on this machine. Name one with --address.")


def get_bind_error(address: str) -> str:
    """Return why nothing can listen on the address, or an empty string."""
    host, port = split_address(address)
    host = "" if host == "[::]" else host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return error.strerror or str(error)
    return ""
