"""Reads Parquet. Each row becomes JSON values for its request, and keeps its typed columns for the output."""

import base64
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import MAX_COLUMNS, MAX_ROW_CHARACTERS, Record
from ovbatch_core.errors import UsageError
from ovbatch_core.json_codec import DECODER, MAX_NESTING, dump_json, is_deeper
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers.columns import IDS, TEXT_FIELDS, Columns
from ovbatch_core.readers.compression import check_expansion, codec_of, open_decompressed
from ovbatch_core.readers.text import row_too_long

_BATCH_ROWS = 1024
_BATCH_BYTES = 4 * 2**20
_REMEDY = "save it as JSONL"


def read_parquet(path: Path, options: ReadOptions, _warn: Warn) -> Iterator[Record]:
    if not codec_of(path):
        yield from _records(path, options)
        return
    # Parquet is read from its end, which a compressed stream does not allow.
    with tempfile.NamedTemporaryFile(prefix="ovbatch-") as copy, open_decompressed(path) as stream:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        yield from _records(Path(copy.name), options)


def _records(path: Path, options: ReadOptions) -> Iterator[Record]:
    """A row's line is its position in the file, from 1."""
    line, columns = 1, Columns(options)
    try:
        for batch in read_batches(path):
            _check_batch(batch, line)
            names = batch.schema.names
            typed = batch.select([field.name for field in batch.schema if field.type != pa.string()])
            cells = [as_json(column) for column in batch.columns]
            roles = columns.roles(names) if columns.finds_input_in(names) else {}
            for field, column in zip(batch.schema, cells, strict=True):
                if _holds_json(field.type):
                    column[:] = [_parse_for_role(cell, field.type, roles.get(field.name)) for cell in column]
            for index, values in enumerate(zip(*cells, strict=True)):
                yield Record(line + index, dict(zip(names, values, strict=True)), None, (typed, index))
            line += len(batch)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"it is damaged, or is not Parquet ({first_line(error)})") from None


def read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    """In bounded memory, however large the row groups are."""
    file_size, size_read = path.stat().st_size, 0
    with path.open("rb") as stream, pq.ParquetFile(stream, buffer_size=2**18, pre_buffer=False) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        check_expansion(sum(group.total_byte_size for group in groups), file_size, _REMEDY)
        for index, group in enumerate(groups):
            # The stated size counts a repeated value once, so the first row is measured as well.
            first = next(file.iter_batches(1, [index], use_threads=False), None)
            row_bytes = max(group.total_byte_size // max(group.num_rows, 1), first.nbytes if first else 0, 1)
            size = max(min(_BATCH_ROWS, _BATCH_BYTES // row_bytes), 1)
            for batch in file.iter_batches(size, [index], use_threads=False):
                batch.validate(full=True)
                batch = pa.record_batch(
                    [cast(column, _plain_type(column.type)) for column in batch.columns], batch.schema.names
                )
                check_expansion(size_read := size_read + batch.nbytes, file_size, _REMEDY)
                yield batch


def cast(column: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Arrow's cast from the null type to itself gives a wrong length inside a list, so none is made without need."""
    return column if column.type == dtype else column.cast(dtype)


def first_line(error: Exception) -> str:
    """Arrow's message can go on for pages, and can quote the damaged bytes."""
    return "".join(filter(str.isprintable, str(error).partition("\n")[0]))


def _check_batch(batch: pa.RecordBatch, line: int) -> None:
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
                raise row_too_long(line + index)


def _plain_type(dtype: pa.DataType) -> pa.DataType:
    """Dictionaries differ from batch to batch, and Arrow's `take` does not support view types."""
    if pa.types.is_dictionary(dtype):
        dtype = dtype.value_type
    if pa.types.is_string_view(dtype) or pa.types.is_large_string(dtype):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(dtype) else dtype


def as_json(column: pa.Array) -> list[Any]:
    dtype = column.type
    if pa.types.is_string(dtype) or pa.types.is_integer(dtype) or pa.types.is_boolean(dtype):
        return list(column.to_pylist())
    if pa.types.is_float32(dtype):
        column = column.cast(pa.string()).cast(pa.float64())  # 0.1, not 0.10000000149011612
    return [_json_value(value) for value in cast(column, _json_type(column.type)).to_pylist()]


def _json_type(dtype: pa.DataType) -> pa.DataType:
    """Arrow turns times and decimals into text itself: Python's types have no nanoseconds, and no year 10,000."""
    if pa.types.is_duration(dtype):
        return pa.int64()
    if pa.types.is_temporal(dtype) or pa.types.is_decimal(dtype) or pa.types.is_null(dtype):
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
