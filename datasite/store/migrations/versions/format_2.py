"""Format 2: privacy budgets, and what is charged to them."""

from alembic import op
from sqlalchemy import Boolean, Column, Float, Integer, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "budgets",
        Column("dataset", Text, primary_key=True),
        Column("epsilon", Float, nullable=False),
        Column("delta", Float, nullable=False),
        Column("restored", Float),
    )
    op.create_table(
        "charges",
        Column("request", Text, primary_key=True),
        Column("dataset", Text, nullable=False, index=True),
        Column("version", Integer, nullable=False),
        Column("person", Text, nullable=False),
        Column("epsilon", Float, nullable=False),
        Column("delta", Float, nullable=False),
        Column("spent", Boolean, nullable=False),
    )
