"""The way in for every file: tells its format from its name and its first bytes, and reads its rows."""

import json
import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ovbatch_core.constants import InputFormat
from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import Record
from ovbatch_core.errors import UsageError
from ovbatch_core.json_codec import DECODER, storable
from ovbatch_core.readers.compression import is_packed, open_unpacked, refuse_unreadable
from ovbatch_core.readers.csv.dialect import find_header
from ovbatch_core.readers.csv.reader import read_delimited
from ovbatch_core.readers.json import read_json, read_jsonl
from ovbatch_core.readers.mapping import ColumnMapper
from ovbatch_core.readers.parquet import read_parquet
from ovbatch_core.readers.text import TextFile, stray_byte

log = logging.getLogger(__name__)

_FORMATS: dict[str, InputFormat] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".json": "json",
    ".csv": "csv",
}
_PACKED = re.compile(r"\.(gz|gzip|zst|zstd)$")
_ARRAY_OF_ROWS = re.compile(r"\[\s*[{\]]")
_OBJECT = re.compile(r'\{\s*"')


def read_rows(
    path: Path, reading: ReadOptions | None = None, *, name: str | None = None, warn: Warn = log.warning
) -> Iterator[Record]:
    """`name` is the file's own, where `path` is a copy. What cannot be read at all raises a UsageError."""
    reading, name = reading or ReadOptions(), name or path.name
    mapper = ColumnMapper(reading, warn)
    try:
        refuse_unreadable(path)
        limit = min(reading.limit or sys.maxsize, sys.maxsize)
        yield from mapper.map_records(islice(_records(path, name, reading, warn), limit))
    except UsageError as error:
        raise UsageError(storable(f"cannot read {name}: {error}")) from None
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror or error}") from None
    except UnicodeError as error:
        reason = f"it is not {error.encoding} ({error.reason})" if isinstance(error, UnicodeDecodeError) else error
        raise UsageError(f"cannot read {name}: {reason}; name its encoding with --encoding") from None


def _records(path: Path, name: str, reading: ReadOptions, warn: Warn) -> Iterator[Record]:
    file = TextFile(path, reading.encoding)
    match reading.format or _format_of(file, name, reading):
        case "parquet":
            return (_read_packed_parquet if is_packed(path) else read_parquet)(path, reading)
        case "jsonl":
            return read_jsonl(path, reading.encoding)
        case "json":
            return read_json(file)
        case "text":
            return _read_lines(file)
        case table:
            return read_delimited(file, "\t" if table == "tsv" else ",", reading, warn)


def _format_of(file: TextFile, name: str, reading: ReadOptions) -> InputFormat:
    named = _FORMATS.get(Path(_PACKED.sub("", name.lower())).suffix)
    with open_unpacked(file.path) as stream:
        if named == "parquet" or stream.read(5) == b"PAR1\x15":
            return "parquet"
    if named in ("csv", "tsv"):
        return named
    if reading.delimiter or reading.columns:
        return "csv"
    head = file.head().strip()
    if named == "text":
        return _text_or_table(head, reading)
    if named or not head or head.startswith(("{", "[")):
        return _layout_of_json(head, named)
    if reading.text_column or _has_header(head, reading):
        return "csv"
    raise UsageError(
        "nothing tells its format; pass --input-format with jsonl, json, csv, tsv, or text for one row a line"
    )


def _layout_of_json(head: str, named: InputFormat | None) -> InputFormat:
    lines = re.split(r"[\r\n]+", head, maxsplit=2)
    if len(lines) > 1 and _is_json(lines[0]):
        return "jsonl"
    if _ARRAY_OF_ROWS.match(head) or (named == "json" and not any(map(_is_json, lines[1:2]))):
        return "json"
    with suppress(ValueError, RecursionError):
        if _OBJECT.match(head) and DECODER.raw_decode(head)[1] > len(lines[0]):
            raise UsageError(
                "line 1: its objects span several lines, and JSONL has one a line; pass --input-format json"
            )
    return "jsonl"


def _text_or_table(head: str, reading: ReadOptions) -> InputFormat:
    """Excel saves a sheet as .txt too."""
    if _OBJECT.match(head) and _is_json(head.splitlines()[0]):
        raise UsageError(
            "its lines look like JSON; pass --input-format jsonl, or --input-format text to take them as they are"
        )
    if reading.id_column or reading.text_column not in (None, "text"):
        return "tsv"
    if _has_header(head, reading, least_columns=2):
        raise UsageError(
            "it looks like a table; pass --input-format csv, or --input-format text to take each line as it is"
        )
    return "text"


def _has_header(head: str, reading: ReadOptions, least_columns: int = 1) -> bool:
    with suppress(UsageError):
        header = find_header(head, ",", reading)
        return len(header.cells) >= least_columns and (header.first_line == 1 or least_columns == 1)
    return False


def _is_json(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), dict | list)
    return False


def _read_lines(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            text = line.rstrip("\r\n")
            fault = stray_byte(text)
            yield Record(number, {"text": storable(text) if fault else text}, fault)


def _read_packed_parquet(path: Path, reading: ReadOptions) -> Iterator[Record]:
    """Parquet is read from its end, which a compressed stream does not allow."""
    with tempfile.TemporaryDirectory(prefix="ovbatch-") as folder:
        with open_unpacked(path) as stream, (copy := Path(folder, "input")).open("wb") as target:
            shutil.copyfileobj(stream, target)
        yield from read_parquet(copy, reading)
