"""What differs between Postgres and SQLite when a table is loaded: the column types, the locks and the bulk insert."""

import logging
import re
import sqlite3
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import psycopg
import pyarrow as pa
import sqlalchemy as sa
from numpy.typing import NDArray

from ovbatch_core.errors import OvbatchError, UnavailableError, UsageError
from ovbatch_core.json_codec import as_text
from ovbatch_core.readers.parquet import as_json
from ovbatch_core.writers.arrow import vector_width

log = logging.getLogger(__name__)

_MAX_VECTOR_WIDTH = 16_000  # pgvector's
# Only after an even number of backslashes is it an escape.
_ESCAPED_NUL = re.compile(r"(\\\\)|\\u0000")
_TAKES_REAL_ARRAY = re.compile(r"(\b(vector|halfvec)(\(\d+\))?|\[\])$")
_REAL = psycopg.postgres.types["float4"].oid
# The classes of SQLSTATE that may pass: a lost connection, a deadlock, a lack of resources, and a shutdown.
_PASSING_STATES = ("08", "40", "53", "57")


@dataclass(frozen=True)
class Column:
    type: str
    default: str | None  # an expression
    is_required: bool  # a new row must give it a value


class Target(ABC):
    """The database that is loaded into, for the length of one transaction."""

    def __init__(self, connection: Any, location: str) -> None:
        self._connection = connection
        self.location = location

    def execute(self, statement: str) -> int:
        return int(self._connection.execute(statement).rowcount)

    def query(self, statement: str) -> list[tuple[Any, ...]]:
        return list(self._connection.execute(statement))

    def table(self, name: str) -> str:
        return ".".join(map(quoted, name.split(".", 1)))

    @abstractmethod
    def columns_of(self, name: str) -> dict[str, Column]:
        """Empty if there is no such table."""

    @abstractmethod
    def lock(self, name: str) -> None:
        """Keeps other loads out of the table until the transaction ends. Call it before the table is changed."""

    @abstractmethod
    def type_of(self, field: pa.Field) -> str: ...

    @abstractmethod
    def copy(self, table: str, types: list[str], batches: Iterable[pa.Table]) -> None: ...


@contextmanager
def open_target(text: str) -> Iterator[Target]:
    url = None
    with suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(text)
    if url is None or url.get_backend_name() not in ("postgresql", "postgres", "sqlite") or not url.database:
        raise UsageError("--to-url must be postgresql://USER@HOST/NAME or sqlite:///FILE")
    location = url.difference_update_query(["password"]).render_as_string(hide_password=True)
    try:
        if url.get_backend_name() == "sqlite":
            with closing(sqlite3.connect(url.database, timeout=60, isolation_level=None)) as file, file:
                file.execute("PRAGMA foreign_keys = ON")  # without it a deleted chunk would leave orphans
                file.execute("BEGIN")
                yield _Sqlite(file, location)
        else:
            # In parts, since SQLAlchemy and libpq escape a URL differently.
            parts: dict[str, Any] = {
                "connect_timeout": 10,
                **url.translate_connect_args(username="user", database="dbname"),
                **url.query,
            }
            with psycopg.connect(**parts) as connection:
                yield _Postgres(connection, location)
    except (sqlite3.Error, psycopg.Error) as error:
        reason = str(error).partition("\n")[0]
        remedy = "; give the table a unique index on custom_id, or for chunks on (custom_id, chunk)" * (
            "ON CONFLICT" in reason
        )
        may_pass = isinstance(error, psycopg.OperationalError) and (error.sqlstate or "08").startswith(_PASSING_STATES)
        raise (UnavailableError if may_pass else OvbatchError)(
            f"cannot load into {location}: {reason}{remedy}"
        ) from None


def quoted(name: str) -> str:
    return '"' + name.replace("\0", "\ufffd").replace('"', '""') + '"'


def _is_vector(field: pa.Field) -> bool:
    is_list = pa.types.is_fixed_size_list(field.type) or pa.types.is_list(field.type)
    return bool(field.name == "embedding" and is_list and field.type.value_type == pa.float32())


def _is_binary(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype) or pa.types.is_fixed_size_binary(dtype))


def _rows(batches: Iterable[pa.Table]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(*map(_cells, batch.schema, batch.columns), strict=True)


def _cells(field: pa.Field, column: pa.ChunkedArray) -> list[Any]:
    """Numbers, text and bytes as they are; vectors as arrays; and anything nested as JSON."""
    if _is_vector(field):
        return list(column.to_numpy())
    if _is_binary(field.type) or pa.types.is_float64(field.type):
        return list(column.to_pylist())
    values = as_json(column.combine_chunks())
    if field.type.num_fields or field.type == pa.uint64():
        return [None if value is None else as_text(value) for value in values]
    return values


def _binary_array(vector: NDArray[np.float32]) -> bytes:
    """Postgres's binary form of real[]: one dimension, no nulls, counted from 1, and each number after its size."""
    numbers = np.empty(len(vector), [("size", ">i4"), ("value", ">f4")])
    numbers["size"], numbers["value"] = 4, vector
    return struct.pack(">5i", 1, 0, _REAL, len(vector), 1) + numbers.tobytes()


class _Sqlite(Target):
    def table(self, name: str) -> str:
        return f"main.{quoted(name)}"

    def columns_of(self, name: str) -> dict[str, Column]:
        is_required = "[notnull] AND dflt_value IS NULL AND NOT (pk AND upper(type) = 'INTEGER')"
        query = f"SELECT name, type, dflt_value, {is_required} FROM pragma_table_info(?, 'main')"
        return {column: Column(*facts) for column, *facts in self._connection.execute(query, (name,))}

    def lock(self, name: str) -> None:
        # A transaction that has read cannot wait for the write lock. So far only the temporary table has changed.
        self.execute("COMMIT")
        self.execute("BEGIN IMMEDIATE")

    def type_of(self, field: pa.Field) -> str:
        dtype = field.type
        if _is_vector(field) or _is_binary(dtype):
            return "BLOB"
        if (pa.types.is_integer(dtype) and dtype != pa.uint64()) or pa.types.is_boolean(dtype):
            return "INTEGER"
        return "REAL" if pa.types.is_floating(dtype) else "TEXT"

    def copy(self, table: str, types: list[str], batches: Iterable[pa.Table]) -> None:
        """A vector is its float32 bytes, as sqlite-vec reads them."""
        self._connection.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(types))})", _rows(batches))


class _Postgres(Target):
    _has_replaced_nul = False

    def columns_of(self, name: str) -> dict[str, Column]:
        query = (
            "SELECT attname, format_type(atttypid, atttypmod), pg_get_expr(adbin, adrelid), "
            "attnotnull AND NOT atthasdef AND attidentity = '' "
            "FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) "
            "WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped"
        )
        return {column: Column(*facts) for column, *facts in self._connection.execute(query, (self.table(name),))}

    def lock(self, name: str) -> None:
        # A lock on the table would stop the user's own writes, and the table may not exist yet.
        self._connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", (f"ovbatch.{name.split('.')[-1]}",))

    def type_of(self, field: pa.Field) -> str:
        dtype = field.type
        if _is_vector(field):
            width = vector_width(field)
            return f"{self._vector_type}({width})" if 0 < width <= _MAX_VECTOR_WIDTH and self._vector_type else "real[]"
        if pa.types.is_timestamp(dtype):
            return "timestamptz" if dtype.tz else "timestamp"
        by_test = {
            "numeric": pa.types.is_decimal(dtype) or dtype == pa.uint64(),
            "bigint": pa.types.is_integer(dtype),
            "double precision": pa.types.is_floating(dtype),
            "boolean": pa.types.is_boolean(dtype),
            "date": pa.types.is_date(dtype),
            "time": pa.types.is_time(dtype),
            "bytea": _is_binary(dtype),
            "jsonb": dtype.num_fields,
        }
        return next((name for name, applies in by_test.items() if applies), "text")

    def copy(self, table: str, types: list[str], batches: Iterable[pa.Table]) -> None:
        """Vectors go in binary. The other columns go as text, which Postgres reads into any type of the user's."""
        self.execute(f"ALTER TABLE {table} ADD ovbatch_position bigint")
        self.execute("CREATE TEMPORARY TABLE ovbatch_vectors (ovbatch_position bigint, vector real[])")
        self.execute("ALTER TABLE ovbatch_vectors ALTER vector SET STORAGE EXTERNAL")  # floats do not compress
        position, has_vectors = 0, False
        for batch in batches:
            vectors: list[Any] = []
            for index, field in enumerate(batch.schema):
                if _is_vector(field) and _TAKES_REAL_ARRAY.search(types[index]):
                    vectors, has_vectors = _cells(field, batch[index]), True
                    batch = batch.set_column(index, field.name, pa.nulls(len(batch), pa.string()))
            with self._connection.cursor() as cursor:
                with cursor.copy(f"COPY {table} FROM STDIN") as copy:
                    for number, row in enumerate(_rows([batch]), position):
                        copy.write_row([*map(self._encode, row, types), number])
                with cursor.copy("COPY ovbatch_vectors FROM STDIN (FORMAT binary)") as copy:
                    copy.set_types(["bigint", "bytea"])  # so the array's bytes are sent as they are
                    for number, vector in enumerate(vectors, position):
                        copy.write_row((number, None if vector is None else _binary_array(vector)))
            position += len(batch)
        if has_vectors:
            self.execute("ANALYZE ovbatch_vectors (ovbatch_position)")
            self.execute(
                f"UPDATE {table} AS staged SET embedding = sent.vector FROM ovbatch_vectors AS sent "
                "WHERE sent.ovbatch_position = staged.ovbatch_position"
            )
        self.execute("DROP TABLE ovbatch_vectors")
        self.execute(f"ALTER TABLE {table} DROP ovbatch_position")
        # Nothing else analyses a temporary table, and without its size the planner may join it row by row.
        self.execute(f"ANALYZE {table}")
        if self._has_replaced_nul:
            log.warning("Postgres cannot hold NUL in text, so each became U+FFFD.")

    @cached_property
    def _vector_type(self) -> str | None:
        with suppress(psycopg.Error), self._connection.transaction():
            self.execute("CREATE EXTENSION IF NOT EXISTS vector")
        query = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'vector'"
        found = self._connection.execute(query).fetchone()
        return f"{found[0]}.vector" if found else None

    def _encode(self, value: Any, sql_type: str) -> Any:
        if isinstance(value, np.ndarray):
            return as_text(value)
        if isinstance(value, str) and ("\\u0000" if sql_type == "jsonb" else "\0") in value:
            if sql_type == "jsonb":
                clean = _ESCAPED_NUL.sub(lambda found: found[1] or "\ufffd", value)
            else:
                clean = value.replace("\0", "\ufffd")
            self._has_replaced_nul |= clean != value
            return clean
        return value
