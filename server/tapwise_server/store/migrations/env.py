"""Alembic's entry point. `Database.migrate` hands it a connection."""

from alembic import context

from tapwise_server.store.database import migration_options
from tapwise_server.store.tables import metadata

context.configure(context.config.attributes["connection"], target_metadata=metadata, **migration_options())
context.run_migrations()
