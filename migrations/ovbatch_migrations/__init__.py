"""The database schema's history, as an Alembic environment."""
