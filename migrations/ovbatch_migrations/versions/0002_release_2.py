"""What release 2 adds to the schema."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _run_jobs_while_their_input_is_read()
    _load_tables_as_rows_finish()


def _run_jobs_while_their_input_is_read() -> None:
    is_whole = sa.CheckConstraint("NOT (has_unread_input AND status = 'completed')", name="jobs_read_to_the_end")
    unread = sa.Column("has_unread_input", sa.Boolean, is_whole, nullable=False, server_default=sa.false())
    op.add_column("ovbatch_jobs", unread)
    op.add_column("ovbatch_jobs", sa.Column("intake_token", sa.Integer, nullable=False, server_default="0"))
    op.execute("UPDATE ovbatch_jobs SET has_unread_input = true WHERE published_at IS NULL")


def _load_tables_as_rows_finish() -> None:
    op.add_column("ovbatch_jobs", sa.Column("destination", sa.JSON))
    op.add_column("ovbatch_jobs", sa.Column("load_due_at", sa.Double))
    op.add_column("ovbatch_jobs", sa.Column("load_error", sa.Text))
    op.create_index("ovbatch_jobs_by_load", "ovbatch_jobs", ["load_due_at"])
