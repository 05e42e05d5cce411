"""Parquet. Each row becomes JSON for the requests, and keeps its typed columns beside that for the results."""

import base64
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.domain.rows import MAX_COLUMNS, MAX_ROW_CHARACTERS, Record
from ovbatch_core.errors import UsageError
from ovbatch_core.json_codec import DECODER, MAX_NESTING, dump_json, is_deeper
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers.columns import IDS, TEXTS, Columns
from ovbatch_core.readers.compression import check_expansion
from ovbatch_core.readers.text import too_long

_BATCH_ROWS = 1024
_BATCH_BYTES = 4 * 2**20
_REMEDY = "save it as JSONL"


def read_parquet(path: Path, reading: ReadOptions) -> Iterator[Record]:
    """A row's line is its place in the file, from 1."""
    line, columns = 1, Columns(reading)
    try:
        for batch in batches_of(path):
            _check(batch, line)
            names = batch.schema.names
            typed = batch.select([field.name for field in batch.schema if field.type != pa.string()])
            cells = [as_json(column) for column in batch.columns]
            roles = columns.roles(names) if columns.finds_input_in(names) else {}
            for place, field in enumerate(batch.schema):
                if _holds_json(field.type):
                    cells[place] = [_for_role(cell, field.type, roles.get(field.name)) for cell in cells[place]]
            for index, values in enumerate(zip(*cells, strict=True)):
                yield Record(line + index, dict(zip(names, values, strict=True)), None, (typed, index))
            line += len(batch)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"it is damaged, or is not Parquet ({first_line(error)})") from None


def batches_of(path: Path) -> Iterator[pa.RecordBatch]:
    """In bounded memory, however large the row groups are."""
    packed, unpacked = path.stat().st_size, 0
    with path.open("rb") as stream, pq.ParquetFile(stream, buffer_size=2**18, pre_buffer=False) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        check_expansion(sum(group.total_byte_size for group in groups), packed, _REMEDY)
        for index, group in enumerate(groups):
            # The stated size counts a repeated value once, so the first row is weighed as well.
            first = next(file.iter_batches(1, [index], use_threads=False), None)
            row_bytes = max(group.total_byte_size // max(group.num_rows, 1), first.nbytes if first else 0, 1)
            size = max(min(_BATCH_ROWS, _BATCH_BYTES // row_bytes), 1)
            for batch in file.iter_batches(size, [index], use_threads=False):
                batch.validate(full=True)
                batch = pa.record_batch(
                    [cast(column, _decoded(column.type)) for column in batch.columns], batch.schema.names
                )
                check_expansion(unpacked := unpacked + batch.nbytes, packed, _REMEDY)
                yield batch


def cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Arrow's cast from the null type to itself gives a wrong length inside a list, so none is made without need."""
    return column if column.type == kind else column.cast(kind)


def first_line(error: Exception) -> str:
    """Arrow's message can go on for pages, and can quote the damaged bytes."""
    return "".join(filter(str.isprintable, str(error).partition("\n")[0]))


def _check(batch: pa.RecordBatch, line: int) -> None:
    names = batch.schema.names
    if len(names) > MAX_COLUMNS:
        raise UsageError(f"there are more columns than the limit of {MAX_COLUMNS:,}")
    if len(set(names)) < len(names):
        raise UsageError(
            f"two columns are named {quote_value(next(n for n in names if names.count(n) > 1))}; rename one"
        )
    if batch.nbytes > MAX_ROW_CHARACTERS:
        for index in range(len(batch)):
            if batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS:
                raise too_long(line + index)


def _decoded(kind: pa.DataType) -> pa.DataType:
    """Each batch has a dictionary of its own, and Arrow can take no rows from a column of views."""
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    if pa.types.is_string_view(kind) or pa.types.is_large_string(kind):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(kind) else kind


def as_json(column: pa.Array) -> list[Any]:
    kind = column.type
    if pa.types.is_string(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return list(column.to_pylist())
    if pa.types.is_float32(kind):
        column = column.cast(pa.string()).cast(pa.float64())  # 0.1, not 0.10000000149011612
    return [_json_value(value) for value in cast(column, _legible(column.type)).to_pylist()]


def _legible(kind: pa.DataType) -> pa.DataType:
    """Arrow spells times and decimals itself: Python's have no nanoseconds, and no year 10,000."""
    if pa.types.is_duration(kind):
        return pa.int64()
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return pa.string()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_legible(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_legible(kind.key_type), _legible(kind.item_type))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_legible(kind.value_type))
    return kind


def _holds_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType) or any(_holds_json(kind.field(at).type) for at in range(kind.num_fields))


def _for_role(value: Any, kind: pa.DataType, role: str | None) -> Any:
    """JSON that is only carried or goes into a template stays as it is spelt, and so does a document that is a text."""
    if role in (None, "place", *IDS):
        return value
    parsed = _parsed(value, kind)
    return value if role in TEXTS and isinstance(value, str) and not isinstance(parsed, str | None) else parsed


def _parsed(value: Any, kind: pa.DataType) -> Any:
    """The value with each text of Arrow's JSON type parsed. One that cannot be is left for the row's own checks."""
    match value:
        case str() if isinstance(kind, pa.JsonType):
            with suppress(ValueError, RecursionError):
                parsed = DECODER.decode(value)
                dump_json(parsed)
                return value if is_deeper(parsed, MAX_NESTING) else parsed
        case dict() if pa.types.is_map(kind):
            return {name: _parsed(entry, kind.item_type) for name, entry in value.items()}
        case dict() if pa.types.is_struct(kind):
            return {name: _parsed(entry, kind.field(name).type) for name, entry in value.items()}
        case list() if kind.num_fields:
            return [_parsed(entry, kind.field(0).type) for entry in value]
    return value


def _json_value(value: Any) -> Any:
    match value:
        case None | str() | int():
            return value
        case float():
            return value if math.isfinite(value) else None
        case dict():
            return {name: _json_value(entry) for name, entry in value.items()}
        case [tuple(), *_]:
            return {str(_json_value(key)): _json_value(entry) for key, entry in value}
        case list():
            return list(map(_json_value, value))
        case bytes():
            try:
                return value.decode()  # older writers mark no column as text
            except UnicodeDecodeError:
                return f"data:;base64,{base64.b64encode(value).decode()}"
    return str(value)
