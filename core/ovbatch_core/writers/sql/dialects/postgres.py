"""Postgres's column types, locks and COPY, with pgvector where it has that."""

import logging
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import psycopg
import pyarrow as pa
from numpy.typing import NDArray

from ovbatch_core.json_codec import as_text
from ovbatch_core.writers.arrow import vector_width
from ovbatch_core.writers.sql.dialects.base import Column, Target, cells, is_binary, is_vector, rows_of

log = logging.getLogger(__name__)

_MAX_NAME_BYTES = 63
_MAX_VECTOR_WIDTH = 16_000  # pgvector's
_MAX_INDEXED_WIDTH = 2_000  # and twice that in half precision
# Only after an even number of backslashes is it an escape.
_ESCAPED_NUL = re.compile(r"(\\\\)|\\u0000")
_TAKES_REAL_ARRAY = re.compile(r"(\b(vector|halfvec)(\(\d+\))?|\[\])$")
_REAL = psycopg.postgres.types["float4"].oid


class Postgres(Target):
    _has_replaced_nul = False

    def columns_of(self, name: str) -> dict[str, Column]:
        query = (
            "SELECT attname, format_type(atttypid, atttypmod), pg_get_expr(adbin, adrelid), "
            "attnotnull AND NOT atthasdef AND attidentity = '' "
            "FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum) "
            "WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped"
        )
        return {column: Column(*facts) for column, *facts in self._connection.execute(query, (self.table(name),))}

    def column_key(self, name: str) -> bytes:
        """A longer name is cut, between two letters."""
        return name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").encode()

    def lock(self, name: str) -> None:
        # A lock on the table would stop the user's own writes, and the table may not exist yet.
        self._connection.execute("SELECT pg_advisory_xact_lock(hashtext(%s))", (f"ovbatch.{name.split('.')[-1]}",))

    @contextmanager
    def reserve(self, name: str, on_wait: Callable[[], None]) -> Iterator[None]:
        key = (f"ovbatch.sync.{name.split('.')[-1]}",)
        if self._connection.execute("SELECT pg_try_advisory_lock(hashtext(%s))", key).fetchone() != (True,):
            on_wait()
            self._connection.execute("SELECT pg_advisory_lock(hashtext(%s))", key)
        self.commit()
        yield  # the lock goes with the connection

    def stream(self, statement: str) -> Iterator[tuple[Any, ...]]:
        with self._connection.cursor("ovbatch") as cursor:
            cursor.itersize = 10_000
            yield from cursor.execute(statement)

    def search_statements(self, name: str) -> list[str]:
        column = self.columns_of(name).get("embedding")
        if not (column and (sized := re.fullmatch(r".*\b(vector|halfvec)\((\d+)\)", column.type))):
            return []
        table, kind, width = (
            name if re.fullmatch(r"[a-z_][a-z0-9_.]*", name) else self.table(name),
            sized[1],
            int(sized[2]),
        )
        vector = "embedding"
        if kind == "vector" and width > _MAX_INDEXED_WIDTH:
            vector, kind = f"(embedding::halfvec({width}))", "halfvec"
        indexes = "SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = to_regclass(%s)"
        definitions = [definition for (definition,) in self._connection.execute(indexes, (self.table(name),))]
        lacks_index = width <= 2 * _MAX_INDEXED_WIDTH and not re.search("USING (hnsw|ivfflat)", " ".join(definitions))
        first = f"SELECT {vector} FROM {table} WHERE embedding IS NOT NULL LIMIT 1"
        search = f"SELECT custom_id FROM {table} ORDER BY {vector} <=> ({first}) LIMIT 5;"
        return [f"CREATE INDEX ON {table} USING hnsw ({vector} {kind}_cosine_ops);"] * lacks_index + [search]

    def type_of(self, field: pa.Field) -> str:
        dtype = field.type
        if is_vector(field):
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
            "bytea": is_binary(dtype),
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
                if is_vector(field) and _TAKES_REAL_ARRAY.search(types[index]):
                    vectors, has_vectors = cells(field, batch[index]), True
                    batch = batch.set_column(index, field.name, pa.nulls(len(batch), pa.string()))
            with self._connection.cursor() as cursor:
                with cursor.copy(f"COPY {table} FROM STDIN") as copy:
                    for number, row in enumerate(rows_of([batch]), position):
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


def _binary_array(vector: NDArray[np.float32]) -> bytes:
    """Postgres's binary form of real[]: one dimension, no nulls, counted from 1, and each number after its size."""
    numbers = np.empty(len(vector), [("size", ">i4"), ("value", ">f4")])
    numbers["size"], numbers["value"] = 4, vector
    return struct.pack(">5i", 1, 0, _REAL, len(vector), 1) + numbers.tobytes()
