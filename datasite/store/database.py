"""A site's SQLite database: transactions, migrations, integrity checks and snapshots."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import URL, Connection, PoolProxiedConnection, create_engine, event, text
from sqlalchemy.exc import DatabaseError
lazy from alembic import command, config

from datasite.core.errors import DatasiteError, DiskError
from datasite.core.files import lock_path
from datasite.core.text import to_single_line
from datasite.store.schema import FORMAT

_MIGRATIONS = Path(__file__).parent / "migrations"
_BUSY_TIMEOUT_SECONDS = 300  # the migration of a large home holds the write lock
_SELECT_FORMAT = "SELECT version_num FROM alembic_version"
_RESTORE_ADVICE = "Restore it from a backup."
_DISK_ERROR_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
_ADVICE = {
    sqlite3.SQLITE_BUSY: "Another command is writing to it. Try again when that has ended.",
    sqlite3.SQLITE_CORRUPT: _RESTORE_ADVICE,
    sqlite3.SQLITE_NOTADB: _RESTORE_ADVICE,
}


class NewerFormatError(DatasiteError):
    """The database or backup was written by a newer release."""


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._engine = create_engine(
            URL.create("sqlite", database=str(path)),
            connect_args={"timeout": _BUSY_TIMEOUT_SECONDS, "isolation_level": None},
            max_overflow=-1,
            hide_parameters=True,
        )
        event.listen(self._engine, "connect", _configure_connection)
        # Reused directly, because a pool checkout costs more than a round's queries.
        self._idle_connections: list[Connection] = []

    def read(self) -> AbstractContextManager[Connection]:
        return self._transaction("BEGIN")

    @contextmanager
    def write(self, durable: bool = True) -> Iterator[Connection]:
        """Open a write transaction, taking the lock first so that check-then-write is atomic.

        With `durable=False`, a power failure before the next write can roll the transaction back.
        """
        sync = f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}"
        with self._lock_writers(), self._transaction(sync, "BEGIN IMMEDIATE") as db:
            yield db

    @contextmanager
    def _lock_writers(self) -> Iterator[None]:
        """Exclude every other writer until a commit and its automatic checkpoint have ended.

        SQLite's own write lock ends before that checkpoint. In SQLite up to 3.51.2, a commit that
        resets the write-ahead log while another connection starts a checkpoint can lose later
        commits (the "WAL-reset bug"). With this lock the two never overlap, in any version.
        """
        with ExitStack() as stack:
            try:
                # Lock the directory: closing a descriptor of the file would drop SQLite's locks.
                stack.enter_context(lock_path(self.path.parent, _BUSY_TIMEOUT_SECONDS))
            except TimeoutError:
                advice = _ADVICE[sqlite3.SQLITE_BUSY]
                raise DatasiteError(f"Cannot use {self.path}. {advice}") from None
            yield

    @contextmanager
    def _transaction(self, *statements: str) -> Iterator[Connection]:
        with translate_errors("use", self.path):
            try:
                db = self._idle_connections.pop()
            except IndexError:
                db = self._engine.connect()
            try:
                with db.begin():
                    for statement in statements:
                        db.connection.execute(statement)
                    yield db
            except BaseException:
                db.close()
                raise
            self._idle_connections.append(db)

    def upgrade(self) -> None:
        """Migrate to this release's format. Raise NewerFormatError, without writing, if newer."""
        self._reject_newer_format(self._read_format())
        with self.read() as db:
            has_version = db.dialect.has_table(db, "alembic_version")
            version = has_version and db.scalar(text(_SELECT_FORMAT))
            needs_vacuum = db.exec_driver_sql("PRAGMA user_version").scalar_one()
        if version != FORMAT:
            self._reject_newer_format(version)
            self._migrate(needs_vacuum := bool(version))
        if needs_vacuum:
            self._vacuum()

    def _migrate(self, needs_vacuum: bool) -> None:
        try:
            with self.write() as db:
                alembic = config.Config(attributes={"connection": db})
                alembic.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
                command.upgrade(alembic, "head")
                # The flag survives a crash, so that the next command completes the upgrade.
                db.exec_driver_sql(f"PRAGMA user_version = {needs_vacuum:d}")
        except DiskError as error:
            if not needs_vacuum:
                raise
            size = f"{self.path.stat().st_size / 2**20:,.1f} MiB"
            raise DiskError(f"{error} Its upgrade to format {FORMAT} needs {size} free.") from None

    def _vacuum(self) -> None:
        """Drop what a migration deleted from the database file and from its write-ahead log."""
        with self._lock_writers(), translate_errors("use", self.path), self._engine.connect() as db:
            db.exec_driver_sql("VACUUM")
            if db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one().busy:
                raise DatasiteError(
                    f"Cannot finish upgrading {self.path} while another program reads it. Stop "
                    "that program, and run this again."
                )
            db.exec_driver_sql("PRAGMA user_version = 0")

    def write_probe(self) -> None:
        """Commit one page, with no change in content. Raise DiskError if that fails."""
        with self.write(durable=False) as db:
            db.exec_driver_sql("PRAGMA application_id = 0")

    def _read_format(self) -> object:
        """Read the format without writing: a normal connection sets WAL mode and checkpoints."""
        has_wal = self.path.with_name(f"{self.path.name}-wal").exists()
        uri = f"{self.path.absolute().as_uri()}?{'mode=ro' if has_wal else 'mode=ro&immutable=1'}"
        with suppress(sqlite3.Error, TypeError), closing(sqlite3.connect(uri, uri=True)) as db:
            return db.execute(_SELECT_FORMAT).fetchone()[0]
        return None  # the normal connection reports the error

    def _reject_newer_format(self, version: object) -> None:
        if version and not (str(version).isdecimal() and int(str(version)) <= int(FORMAT)):
            raise NewerFormatError(
                f"{self.path} has format {version}, from a newer Datasite than this one, which "
                f"knows up to {FORMAT}. Nothing was changed. Upgrade Datasite."
            )

    def check(self) -> None:
        """Read every page, and raise DatasiteError if SQLite finds corruption."""
        with self.read() as db:
            check_integrity(db.connection, self.path)

    def copy_to(self, path: Path) -> None:
        """Write a consistent snapshot of the database to `path`, without blocking writers."""
        with translate_errors("copy", self.path), self._engine.connect() as db:
            db.exec_driver_sql("VACUUM INTO ?", (str(path),))

    def close(self) -> None:
        while self._idle_connections:
            self._idle_connections.pop().close()
        self._engine.dispose()


@contextmanager
def translate_errors(action: str, path: Path) -> Iterator[None]:
    """Raise SQLite's errors as DatasiteError or DiskError, naming `action` and `path`."""
    try:
        yield
    except (DatabaseError, sqlite3.DatabaseError) as error:
        cause = getattr(error, "orig", error)
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
        advice = _ADVICE.get(code, "Check that the disk has room and can be written to.")
        raise (DiskError if code in _DISK_ERROR_CODES else DatasiteError)(
            f"Cannot {action} {path}: {cause}. Nothing was changed. {advice}"
        ) from None


def check_integrity(connection: sqlite3.Connection | PoolProxiedConnection, path: Path) -> None:
    [(result,)] = connection.execute("PRAGMA integrity_check(1)")
    if result != "ok":
        raise DatasiteError(f"{path} is damaged: {to_single_line(result)}. {_RESTORE_ADVICE}")


def _configure_connection(connection: sqlite3.Connection, _: object) -> None:
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON"):
        connection.execute(f"PRAGMA {pragma}")
