"""Alembic's entry point. It runs on the connection that `upgrade` hands it."""

from alembic import context

from ovbatch_migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
