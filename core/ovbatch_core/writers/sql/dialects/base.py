"""What a load needs of a database, and the cells that it sends there."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ovbatch_core.json_codec import as_text
from ovbatch_core.readers.typed_rows import as_json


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

    def stream(self, statement: str) -> Iterator[tuple[Any, ...]]:
        yield from self._connection.execute(statement)

    def commit(self) -> None:
        """Another transaction follows."""
        self._connection.commit()

    def table(self, name: str) -> str:
        return ".".join(map(quoted, name.split(".", 1)))

    @abstractmethod
    def columns_of(self, name: str) -> dict[str, Column]:
        """Empty if there is no such table."""

    @abstractmethod
    def column_key(self, name: str) -> bytes:
        """The same for all names that this database takes for one column."""

    @abstractmethod
    def lock(self, name: str) -> None:
        """Keeps other loads out of the table until the transaction ends. Call it before the table is changed."""

    @abstractmethod
    def reserve(self, name: str, on_wait: Callable[[], None]) -> AbstractContextManager[None]:
        """Keeps other syncs from the table across transactions, and ends with this process at the latest."""

    def search_statements(self, name: str) -> list[str]:
        """For a table of vectors: the index that it lacks, and a query to try."""
        return []

    @abstractmethod
    def type_of(self, field: pa.Field) -> str: ...

    @abstractmethod
    def copy(self, table: str, types: list[str], batches: Iterable[pa.Table]) -> None: ...


def quoted(name: str) -> str:
    return '"' + name.replace("\0", "\ufffd").replace('"', '""') + '"'


def is_vector(field: pa.Field) -> bool:
    is_list = pa.types.is_fixed_size_list(field.type) or pa.types.is_list(field.type)
    return bool(field.name == "embedding" and is_list and field.type.value_type == pa.float32())


def is_binary(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_binary(dtype) or pa.types.is_large_binary(dtype) or pa.types.is_fixed_size_binary(dtype))


def rows_of(batches: Iterable[pa.Table]) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(*map(cells, batch.schema, batch.columns), strict=True)


def cells(field: pa.Field, column: pa.ChunkedArray) -> list[Any]:
    """Numbers, text and bytes as they are; vectors as arrays; and anything nested as JSON."""
    if is_vector(field):
        return list(column.to_numpy())
    if is_binary(field.type) or pa.types.is_float64(field.type):
        return list(column.to_pylist())
    values = as_json(column.combine_chunks())
    if getattr(field.type, "storage_type", field.type).num_fields or field.type == pa.uint64():
        return [None if value is None else as_text(value) for value in values]
    return values
