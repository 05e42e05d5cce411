"""The rows of a query, streamed from Postgres or SQLite in a read-only transaction."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import psycopg
import pyarrow as pa
from psycopg.types.string import TextLoader

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import MAX_ROW_CHARACTERS, Record
from ovbatch_core.errors import UsageError
from ovbatch_core.json_codec import MAX_NESTING, escape_surrogates, is_deeper, parse_nested
from ovbatch_core.locations import scheme_of
from ovbatch_core.readers.inputs.base import Input
from ovbatch_core.readers.mapping.columns import STRUCTURED_FIELDS, Columns
from ovbatch_core.readers.text import decoding_error, row_too_long
from ovbatch_core.readers.typed_rows import as_json, check_names, first_line, json_value
from ovbatch_core.user_database import DatabaseUrl

_ROWS_AT_ONCE = 256
# Any other type becomes its JSON value, or text.
_ARROW_TYPES = {
    psycopg.postgres.types[name].oid: dtype
    for name, dtype in {
        "bool": pa.bool_(),
        "int2": pa.int16(),
        "int4": pa.int32(),
        "int8": pa.int64(),
        "float4": pa.float32(),
        "float8": pa.float64(),
        "bytea": pa.binary(),
        "date": pa.date32(),
        "timestamp": pa.timestamp("us"),
        "timestamptz": pa.timestamp("us", "UTC"),
    }.items()
}
# psycopg's own values would be other texts: a month becomes "30 days", a zero "0E-8", and a record a Python tuple.
_READ_AS_TEXT = ("interval", "numeric", "record", "time", "timetz")
_OF_FILES = ("format", "encoding", "delimiter", "columns", "sheet", "file_column")


def name_of(paths: Sequence[str]) -> str:
    return escape_surrogates(str(_url_of(paths)) if scheme_of(paths[0]) else Path(paths[0]).name)  # type: ignore[no-any-return]


@contextmanager
def open_query(paths: Sequence[str], options: ReadOptions) -> Iterator[Input]:
    name = name_of(paths)
    if options.query is None:
        raise UsageError(f'{name} is a database; choose its rows with --query "select id, body from ..."')
    for option in _OF_FILES:
        if getattr(options, option) is not None:
            flag = "input-format" if option == "format" else option.replace("_", "-")
            raise UsageError(f"--{flag} is for files, so it does not go with --query")
    yield Query(name, options, _url_of(paths))


def _url_of(paths: Sequence[str]) -> DatabaseUrl:
    if len(paths) > 1:
        raise UsageError("a database must be the only input")
    return DatabaseUrl(paths[0] if "://" in paths[0] else f"sqlite:///{paths[0]}", "with --query, the input")


class Query(Input):
    def __init__(self, name: str, options: ReadOptions, url: DatabaseUrl) -> None:
        super().__init__(name, options)
        self._url = url

    def read(self, warn: Warn) -> Iterator[Record]:
        try:
            with (_sqlite_cursor if self._url.is_sqlite else _postgres_cursor)(self._url) as cursor:
                cursor.execute(self.options.query)
                if cursor.description is None:
                    raise UsageError("--query gives no rows; it must be a SELECT")
                yield from self._records(cursor)
        except (sqlite3.Error, sqlite3.Warning, psycopg.Error, RecursionError) as error:
            # With no SQLSTATE it is psycopg's own: Python has no year before 1 or after 9999.
            is_unloadable = isinstance(error, psycopg.DataError) and error.sqlstate is None
            advice = "; in --query, cast its column to text, as in valid_until::text" * is_unloadable
            raise UsageError(first_line(error) + advice) from None

    def _records(self, cursor: Any) -> Iterator[Record]:
        check_names(names := [column[0] for column in cursor.description])
        types = {column[0]: _ARROW_TYPES[column[1]] for column in cursor.description if column[1] in _ARROW_TYPES}
        columns, line = Columns(self.options), 1
        roles = columns.roles(names) if columns.finds_input_in(names) else {}
        while rows := cursor.fetchmany(_ROWS_AT_ONCE):
            cells = dict(zip(names, zip(*rows, strict=True), strict=True))
            typed = pa.record_batch({name: pa.array(cells[name], dtype) for name, dtype in types.items()})
            values = [
                as_json(typed[name]) if name in types else _values(cells[name], roles.get(name)) for name in names
            ]
            for index, row in enumerate(zip(*values, strict=True)):
                text = "".join(value for value in row if isinstance(value, str))
                if len(text) > MAX_ROW_CHARACTERS:
                    raise row_too_long(line)
                fields, error = dict(zip(names, row, strict=True)), decoding_error(text)
                fields = escape_surrogates(fields) if error else fields
                yield Record(line, fields, error, (typed, index) if types else None, origin=f"row {line}")
                line += 1


def _values(cells: Sequence[Any], role: str | None) -> list[Any]:
    """SQLite has no type for a list, so one is JSON in its cell."""
    if is_deeper(list(cells), MAX_NESTING):
        raise UsageError(f"a value is nested more than {MAX_NESTING} deep, which is the limit")
    values = map(json_value, cells)
    return [parse_nested(value) if role in STRUCTURED_FIELDS and isinstance(value, str) else value for value in values]


@contextmanager
def _postgres_cursor(url: DatabaseUrl) -> Iterator[Any]:
    """A named cursor takes one statement, and only one that gives rows."""
    with closing(psycopg.connect(**url.postgres_arguments())) as connection:
        connection.read_only = True
        connection.execute("SET LOCAL DateStyle = ISO")  # psycopg reads a time zone in no other
        for name in _READ_AS_TEXT:
            connection.adapters.register_loader(name, TextLoader)
        with connection.cursor("ovbatch") as cursor:
            yield cursor


@contextmanager
def _sqlite_cursor(url: DatabaseUrl) -> Iterator[Any]:
    uri = f"{Path(url.database).absolute().as_uri()}?mode=ro"
    with closing(sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None, check_same_thread=False)) as file:
        file.text_factory = lambda text: text.decode(errors="surrogateescape")
        file.execute("BEGIN")
        yield file.cursor()
