"""Alembic's entry point. Migrations run inside the transaction that `Database` hands over."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="tuner_schema")
context.run_migrations()
