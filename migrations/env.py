"""Runs migrations in the transaction that `store.engine.migrate` has opened and locked."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
