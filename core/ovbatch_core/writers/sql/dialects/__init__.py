"""Opens the database that is loaded into."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

import psycopg

from ovbatch_core.errors import OvbatchError, UnavailableError
from ovbatch_core.user_database import DatabaseUrl
from ovbatch_core.writers.sql.dialects.base import Target
from ovbatch_core.writers.sql.dialects.postgres import Postgres
from ovbatch_core.writers.sql.dialects.sqlite import Sqlite

# The classes of SQLSTATE that may pass: a lost connection, a deadlock, a lack of resources, and a shutdown.
_PASSING_STATES = ("08", "40", "53", "57")


@contextmanager
def open_target(text: str) -> Iterator[Target]:
    url = DatabaseUrl(text, "--to-url")
    location = str(url)
    try:
        if url.is_sqlite:
            with closing(sqlite3.connect(url.database, timeout=60, isolation_level=None)) as file, file:
                file.execute("PRAGMA foreign_keys = ON")  # without it a deleted chunk would leave orphans
                file.execute("BEGIN")
                yield Sqlite(file, location)
        else:
            with psycopg.connect(**url.postgres_arguments()) as connection:
                yield Postgres(connection, location)
    except (sqlite3.Error, psycopg.Error) as error:
        reason = str(error).partition("\n")[0]
        remedy = "; give the table a unique index on custom_id, or for chunks on (custom_id, chunk)" * (
            "ON CONFLICT" in reason
        )
        may_pass = isinstance(error, psycopg.OperationalError) and (error.sqlstate or "08").startswith(_PASSING_STATES)
        raise (UnavailableError if may_pass else OvbatchError)(
            f"cannot load into {location}: {reason}{remedy}"
        ) from None
