"""Format 3: each dataset's rows move from the `chunks` table to a file of their own."""

import secrets
import sqlite3
from contextlib import closing
from pathlib import Path

from alembic import op
from sqlalchemy import Column, Connection, Text

from datasite.core.files import make_private_directory, sync_path

revision = "3"
down_revision = "2"

_CREATE_TABLE = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE chunks (id INTEGER PRIMARY KEY, mock BOOLEAN, column_key TEXT, data BLOB);
    CREATE INDEX chunks_by_column ON chunks (mock, column_key);
"""


def upgrade() -> None:
    db = op.get_bind()
    op.add_column("datasets", Column("file", Text))
    directory = Path(str(db.engine.url.database)).with_name("data")
    make_private_directory(directory)
    paths = []
    try:
        query = "SELECT name FROM datasets WHERE description IS NOT NULL"
        for (name,) in db.exec_driver_sql(query).all():
            paths.append(path := directory / f"{secrets.token_hex(16)}.db")
            _copy_chunks(db, name, path)
            db.exec_driver_sql("UPDATE datasets SET file = ? WHERE name = ?", (path.name, name))
    except BaseException:
        for path in paths:
            path.unlink(missing_ok=True)
        raise
    sync_path(directory)
    sync_path(directory.parent)
    # Zeroing the pages would need as much space again. The VACUUM after a migration drops them.
    db.exec_driver_sql("PRAGMA secure_delete = OFF")
    op.drop_table("chunks")
    db.exec_driver_sql("PRAGMA secure_delete = ON")


def _copy_chunks(db: Connection, dataset: str, path: Path) -> None:
    query = "SELECT id, mock, column_key, data FROM chunks NOT INDEXED WHERE dataset = ?"
    path.touch(0o600)
    with (
        closing(sqlite3.connect(path)) as file,
        closing(db.connection.execute(query, (dataset,))) as rows,
    ):
        file.executescript(_CREATE_TABLE).executemany("INSERT INTO chunks VALUES (?,?,?,?)", rows)
        file.commit()
    sync_path(path)
