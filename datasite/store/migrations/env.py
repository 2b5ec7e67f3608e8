"""Alembic's entry point. It runs in the transaction that `datasite.store.database` opens."""

from alembic import context

from datasite.store.schema import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    render_as_batch=True,
)
context.run_migrations()
