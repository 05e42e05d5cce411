"""SQLite's column types, locks and bulk insert."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from filelock import FileLock, Timeout

from ovbatch_core.writers.sql.dialects.base import Column, Target, is_binary, is_vector, quoted, rows_of


class Sqlite(Target):
    def table(self, name: str) -> str:
        return f"main.{quoted(name)}"

    def columns_of(self, name: str) -> dict[str, Column]:
        is_required = "[notnull] AND dflt_value IS NULL AND NOT (pk AND upper(type) = 'INTEGER')"
        query = f"SELECT name, type, dflt_value, {is_required} FROM pragma_table_info(?, 'main')"
        return {column: Column(*facts) for column, *facts in self._connection.execute(query, (name,))}

    def column_key(self, name: str) -> bytes:
        """Only ASCII letters lose their case."""
        return name.encode().lower()

    def lock(self, name: str) -> None:
        # A transaction that has read cannot wait for the write lock. So far only the temporary table has changed.
        self.execute("COMMIT")
        self.execute("BEGIN IMMEDIATE")

    def commit(self) -> None:
        self.execute("COMMIT")
        self.execute("BEGIN")

    @contextmanager
    def reserve(self, name: str, on_wait: Callable[[], None]) -> Iterator[None]:
        ((_, _, file), *_) = self.query("PRAGMA database_list")
        lock = FileLock(f"{Path(file).resolve()}.{zlib.crc32(name.lower().encode()):08x}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def type_of(self, field: pa.Field) -> str:
        dtype = field.type
        if is_vector(field) or is_binary(dtype):
            return "BLOB"
        if (pa.types.is_integer(dtype) and dtype != pa.uint64()) or pa.types.is_boolean(dtype):
            return "INTEGER"
        return "REAL" if pa.types.is_floating(dtype) else "TEXT"

    def copy(self, table: str, types: list[str], batches: Iterable[pa.Table]) -> None:
        """A vector is its float32 bytes, as sqlite-vec reads them."""
        self._connection.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(types))})", rows_of(batches))
