"""Turns Arrow batches into records: JSON values for the request, and the typed columns for the output."""

import base64
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.domain.rows import MAX_COLUMNS, MAX_ROW_CHARACTERS, Record, records_from
from ovbatch_core.errors import UsageError
from ovbatch_core.json_codec import DECODER, MAX_NESTING, dump_json, is_deeper
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers.mapping.columns import IDS, TEXT_FIELDS, Columns
from ovbatch_core.readers.text import row_too_long

_BATCH_ROWS = 1024
_BATCH_BYTES = 4 * 2**20
_MAX_ARROW_DAYS = 11_000_000  # from 1970. Arrow's text of a time has a year of 16 bits, which wraps around.


def records_of(batches: Iterable[pa.RecordBatch], options: ReadOptions) -> Iterator[Record]:
    """A row's line is its position, from 1."""
    line, columns = 1, Columns(options)
    for batch in batches:
        _check_batch(batch, line)
        names = batch.schema.names
        typed = batch.select([field.name for field in batch.schema if _is_kept_typed(field.type)])
        cells = [as_json(column) for column in batch.columns]
        roles = columns.roles(names) if columns.finds_input_in(names) else {}
        for field, column in zip(batch.schema, cells, strict=True):
            if _holds_json(field.type):
                column[:] = [_parse_for_role(cell, field.type, roles.get(field.name)) for cell in column]
        yield from records_from(line, map(dict, map(zip, repeat(names), zip(*cells, strict=True))), typed)
        line += len(batch)


@contextmanager
def refusing_damage(format_name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"it is damaged, or is not {format_name} ({first_line(error)})") from None


def rows_in_a_batch(row_bytes: int) -> int:
    return max(min(_BATCH_ROWS, _BATCH_BYTES // max(row_bytes, 1)), 1)


def with_plain_types(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)
    columns = (cast(each, castable_type(each.type)) if _holds_view(each.type) else each for each in batch.columns)
    return pa.record_batch([cast(column, _plain_type(column.type)) for column in columns], batch.schema.names)


def check_names(names: list[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise UsageError(f"there are more columns than the limit of {MAX_COLUMNS:,}")
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise UsageError(f"two columns are named {quote_value(repeated)}; rename one")


def cast(column: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Arrow's cast from the null type to itself gives a wrong length inside a list, so none is made without need."""
    return column if column.type == dtype else column.cast(dtype)


def first_line(error: Exception) -> str:
    """Arrow's message can go on for pages, and can quote the damaged bytes."""
    return "".join(filter(str.isprintable, str(error).partition("\n")[0]))


def _check_batch(batch: pa.RecordBatch, line: int) -> None:
    check_names(batch.schema.names)
    if batch.nbytes > MAX_ROW_CHARACTERS:
        for index in range(len(batch)):
            if batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS:
                raise row_too_long(line + index)


def _plain_type(dtype: pa.DataType) -> pa.DataType:
    """Dictionaries differ from batch to batch."""
    if pa.types.is_dictionary(dtype):
        dtype = dtype.value_type
    return pa.string() if pa.types.is_large_string(dtype) else dtype


def _holds_view(dtype: pa.DataType) -> bool:
    if pa.types.is_dictionary(dtype):
        return _holds_view(dtype.value_type)
    is_view = pa.types.is_string_view(dtype) or pa.types.is_binary_view(dtype)
    return is_view or any(_holds_view(dtype.field(at).type) for at in range(dtype.num_fields))


def castable_type(dtype: pa.DataType) -> pa.DataType:
    """Polars saves all text as views, which Arrow's `take` does not support. Nulls become text too: see `cast`."""
    if pa.types.is_dictionary(dtype):
        return pa.dictionary(dtype.index_type, castable_type(dtype.value_type))
    if pa.types.is_struct(dtype):
        return pa.struct([field.with_type(castable_type(field.type)) for field in dtype])
    if pa.types.is_map(dtype):
        return pa.map_(castable_type(dtype.key_type), castable_type(dtype.item_type))
    if pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype):
        return pa.list_(castable_type(dtype.value_type), getattr(dtype, "list_size", -1))
    if pa.types.is_string_view(dtype) or pa.types.is_null(dtype):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(dtype) else dtype


def _is_kept_typed(dtype: pa.DataType) -> bool:
    """Text loses nothing as JSON. Typed columns are stored in Parquet, which has no union and no empty struct."""
    if pa.types.is_nested(dtype) or pa.types.is_run_end_encoded(dtype):  # not nested to pyarrow 25
        try:
            pq.write_metadata(pa.schema({"column": dtype}), pa.BufferOutputStream())
        except pa.ArrowNotImplementedError:
            return False
    return bool(dtype != pa.string())


def as_json(column: pa.Array) -> list[Any]:
    dtype = column.type
    if pa.types.is_string(dtype) or pa.types.is_integer(dtype) or pa.types.is_boolean(dtype):
        return list(column.to_pylist())
    if pa.types.is_float32(dtype):
        column = column.cast(pa.string()).cast(pa.float64())  # 0.1, not 0.10000000149011612
    values = [json_value(value) for value in cast(column, _json_type(column.type)).to_pylist()]
    return _respelt(values, far_times) if (far_times := _far_times(column)) else values


def _far_times(column: pa.Array) -> dict[str, str]:
    """The right text of each time that Arrow cannot write, by the one that Arrow makes of it."""
    dtype = column.type
    if pa.types.is_struct(dtype):
        return dict(pair for child in column.flatten() for pair in _far_times(child).items())
    if pa.types.is_map(dtype):
        return _far_times(column.values)
    if pa.types.is_list(dtype) or pa.types.is_large_list(dtype):
        return _far_times(column.flatten())
    if not (pa.types.is_date(dtype) or pa.types.is_timestamp(dtype)):
        return {}
    unit: Any = "D" if pa.types.is_date32(dtype) else getattr(dtype, "unit", "ms")
    limit = _MAX_ARROW_DAYS * int(np.timedelta64(1, "D") / np.timedelta64(1, unit))
    far = [ticks for ticks in column.view(f"int{dtype.bit_width}").drop_null().to_pylist() if abs(ticks) > limit]

    def text_of(ticks: int) -> str:
        if abs(ticks) >= 2 ** (dtype.bit_width - 1) - 1:  # as DuckDB and Postgres store an infinite time
            return "infinity" if ticks > 0 else "-infinity"
        return str(np.datetime64(ticks, unit)).replace("T", " ") + "Z" * bool(getattr(dtype, "tz", None))

    return dict(zip(pa.array(far, dtype).cast(pa.string()).to_pylist(), map(text_of, far), strict=True))


def _respelt(value: Any, spellings: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {name: _respelt(entry, spellings) for name, entry in value.items()}
    return [_respelt(entry, spellings) for entry in value] if isinstance(value, list) else spellings.get(value, value)


def _json_type(dtype: pa.DataType) -> pa.DataType:
    """Arrow turns times into text itself: Python's types have no nanoseconds, and no year 10,000."""
    if pa.types.is_duration(dtype):
        return pa.int64()
    if pa.types.is_temporal(dtype) or pa.types.is_null(dtype):
        return pa.string()
    if pa.types.is_struct(dtype):
        return pa.struct([field.with_type(_json_type(field.type)) for field in dtype])
    if pa.types.is_map(dtype):
        return pa.map_(_json_type(dtype.key_type), _json_type(dtype.item_type))
    if pa.types.is_list(dtype) or pa.types.is_large_list(dtype):
        return pa.large_list(_json_type(dtype.value_type))
    return dtype


def _holds_json(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.JsonType) or any(_holds_json(dtype.field(at).type) for at in range(dtype.num_fields))


def _parse_for_role(value: Any, dtype: pa.DataType, role: str | None) -> Any:
    """Parses JSON for a request field. Carried columns, template values and documents used as text stay as written."""
    if role in (None, "place", *IDS):
        return value
    parsed = _parse_json(value, dtype)
    return value if role in TEXT_FIELDS and isinstance(value, str) and not isinstance(parsed, str | None) else parsed


def _parse_json(value: Any, dtype: pa.DataType) -> Any:
    """The value with each text of Arrow's JSON type parsed. Invalid JSON is left for row validation."""
    match value:
        case str() if isinstance(dtype, pa.JsonType):
            with suppress(ValueError, RecursionError):
                parsed = DECODER.decode(value)
                dump_json(parsed)
                return value if is_deeper(parsed, MAX_NESTING) else parsed
        case dict() if pa.types.is_map(dtype):
            return {name: _parse_json(entry, dtype.item_type) for name, entry in value.items()}
        case dict() if pa.types.is_struct(dtype):
            return {name: _parse_json(entry, dtype.field(name).type) for name, entry in value.items()}
        case list() if dtype.num_fields:
            return [_parse_json(entry, dtype.field(0).type) for entry in value]
    return value


def json_value(value: Any) -> Any:
    match value:
        case None | str() | int():
            return value
        case float():
            return value if math.isfinite(value) else None
        case Decimal():
            return f"{value:f}"  # `str` gives 0E-10
        case dict():
            return {name: json_value(entry) for name, entry in value.items()}
        case [tuple(), *_]:
            return {str(json_value(key)): json_value(entry) for key, entry in value}
        case list():
            return list(map(json_value, value))
        case bytes():
            try:
                return value.decode()  # older writers mark no column as text
            except UnicodeDecodeError:
                return f"data:;base64,{base64.b64encode(value).decode()}"
    return str(value)
