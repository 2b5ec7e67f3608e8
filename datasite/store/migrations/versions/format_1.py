"""Format 1: the first tables."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Float, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def _add_table(
    name: str, key: list[str], /, unique: str = "", optional: str = "", **types: Any
) -> None:
    op.create_table(
        name,
        *(
            Column(c, kind, primary_key=c in key, unique=c == unique, nullable=c == optional)
            for c, kind in types.items()
        ),
    )


def upgrade() -> None:
    _add_table("site", ["name"], name=Text, record_head=Text)
    _add_table("peers", ["name"], unique="identity", name=Text, identity=LargeBinary)
    _add_table("invites", ["secret_hash"], secret_hash=LargeBinary, researcher=Text, expires=Float)
    _add_table(
        "researchers",
        ["name"],
        unique="token_hash",
        name=Text,
        token_hash=LargeBinary,
        joined=Float,
    )
    _add_table(
        "datasets",
        ["name"],
        optional="description",
        name=Text,
        version=Integer,
        description=LargeBinary,
        rows=Integer,
        people=Integer,
        people_by_column=JSON,
        most_rows=JSON,
        added=Float,
    )
    _add_table(
        "chunks", ["id"], id=Integer, dataset=Text, mock=Boolean, column_key=Text, data=LargeBinary
    )
    _add_table(
        "requests",
        ["id"],
        id=Text,
        researcher=Text,
        dataset=Text,
        purpose=Text,
        status=Text,
        reason=Text,
        received=Float,
        expires=Float,
        retries=Integer,
        last_number=Integer,
        rounds=JSON,
        started=JSON,
        answered=JSON,
    )
    _add_table("documents", ["id"], id=Text, data=LargeBinary)
    _add_table("rosters", ["id"], id=Integer, dataset=Text, request=Text, members=JSON)
    _add_table(
        "rounds",
        ["request", "number"],
        request=Text,
        number=Integer,
        step=Text,
        round=Integer,
        started=Float,
        outcome=Text,
        output=Text,
        figures=JSON,
    )
    _add_table(
        "record", ["number"], number=Integer, time=Float, event=Text, details=Text, hash=Text
    )
    op.create_index("chunks_by_column", "chunks", ["dataset", "mock", "column_key"])
    op.create_index("requests_by_researcher", "requests", ["researcher", "received"])
    op.create_index("ix_rosters_dataset", "rosters", ["dataset"])
