"""Chooses a file's reader from its name and its first bytes. `read_rows` reads one local file."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import Record
from ovbatch_core.errors import UsageError
from ovbatch_core.json_codec import DECODER, escape_surrogates
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers import READERS
from ovbatch_core.readers.compression import open_decompressed, refuse_bomb, suffix_of
from ovbatch_core.readers.csv.dialect import find_header
from ovbatch_core.readers.mapping.mapper import ColumnMapper
from ovbatch_core.readers.text import TextFile

log = logging.getLogger(__name__)

_UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "an Office document in the old format, or with a password; save it as .xlsx or CSV",
    b"\xfd7zXZ\0": "packed with xz; unpack it, or use gzip or zstd",
    b"BZh91AY": "packed with bzip2; unpack it, or use gzip or zstd",
    b"%PDF-": "a PDF; extract its text first",
    b"SQLite format 3\0": 'a SQLite database; choose its rows with --query "select ..."',
}
_ARRAY_OF_ROWS = re.compile(r"\[\s*[{\]]")
_OBJECT = re.compile(r'\{\s*"')


def read_rows(
    path: Path,
    options: ReadOptions | None = None,
    *,
    name: str | None = None,
    warn: Warn = log.warning,
    raw: bool = False,
) -> Iterator[Record]:
    """`name` is the original file's, if `path` is a copy. Raises UsageError for a file that cannot be read at all.

    With `raw`, the columns stay as the file has them, for the caller's own ColumnMapper.
    """
    options, name = options or ReadOptions(), name or path.name
    return as_rows(read_file(path, name, options, warn), options, name, warn, raw=raw)


def read_file(path: Path, name: str, options: ReadOptions, warn: Warn) -> Iterator[Record]:
    """All that its reader gives."""
    by_magic = _format_by_magic(path)
    refuse_bomb(path)
    chosen = options.format or by_magic or _guess_format(path, name, options)
    if options.sheet is not None and chosen != "xlsx":
        raise UsageError(f"--sheet is for an Excel workbook, and this is {chosen}")
    yield from resolve_name(f"{__package__}.{READERS[chosen].reader}")(path, options, warn)


def as_rows(records: Iterable[Record], options: ReadOptions, name: str, warn: Warn, *, raw: bool) -> Iterator[Record]:
    """What every input's records go through: the limit, the mapping of columns, and its name before each refusal."""
    if options.format is not None and options.format not in READERS:
        *others, last = map(repr, READERS)
        expected = f"{', '.join(others)} or {last}"
        raise UsageError(f'the option "format" is {quote_value(options.format)}: input should be {expected}')
    mapper = ColumnMapper(options, warn)
    with refusals_after(f"cannot read {name}"):
        records = islice(records, min(options.limit or sys.maxsize, sys.maxsize))
        yield from records if raw else mapper.map_records(records)


@contextmanager
def refusals_after(prefix: str) -> Iterator[None]:
    """Turns whatever stops the reading into a UsageError that begins with `prefix`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(escape_surrogates(f"{prefix}: {error}")) from None
    except OSError as error:
        raise UsageError(f"{prefix}: {error.strerror or error}") from None
    except UnicodeError as error:
        reason = f"it is not {error.encoding} ({error.reason})" if isinstance(error, UnicodeDecodeError) else error
        raise UsageError(f"{prefix}: {reason}; name its encoding with --encoding") from None


def format_by_name(name: str) -> str | None:
    suffix = suffix_of(name)
    return next((format_name for format_name, spec in READERS.items() if suffix in spec.suffixes), None)


def _format_by_magic(path: Path) -> str | None:
    """Raises UsageError for a well-known kind of file that has no reader."""
    with open_decompressed(path) as stream:
        start = stream.read(512)
    for format_name, spec in READERS.items():
        if start.startswith(spec.magic_bytes):
            return format_name
    if start[257:262] == b"ustar" and b"\0" in start:
        raise UsageError("it is a tar archive; unpack it")
    for magic, description in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise UsageError(f"it is {description}")
    return None


def _guess_format(path: Path, name: str, options: ReadOptions) -> str:
    named = format_by_name(name)
    # People use these suffixes loosely, so the content decides. A real workbook or Arrow file has its magic bytes.
    if named and named not in ("jsonl", "json", "text", "xlsx", "arrow"):
        return named
    if options.delimiter or options.columns:
        return "csv"
    head = TextFile(path, options.encoding).head().strip()
    if named == "text":
        return _text_or_table(head, options)
    if named in ("jsonl", "json") or not head or head.startswith(("{", "[")):
        return _json_or_jsonl(head, named)
    if options.text_column or _has_header(head, options):
        return "csv"
    raise UsageError(
        "nothing tells its format; pass --input-format with jsonl, json, csv, tsv, or text for one row a line, "
        "or documents for one row a file"
    )


def _json_or_jsonl(head: str, named: str | None) -> str:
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


def _text_or_table(head: str, options: ReadOptions) -> str:
    """Excel saves a sheet as .txt too."""
    if _OBJECT.match(head) and _is_json(head.splitlines()[0]):
        raise UsageError(
            "its lines look like JSON; pass --input-format jsonl, or --input-format text to take them as they are"
        )
    if options.id_column or options.text_column not in (None, "text"):
        return "tsv"
    if _has_header(head, options, min_columns=2):
        raise UsageError(
            "it looks like a table; pass --input-format csv, or --input-format text to take each line as it is"
        )
    return "text"


def _has_header(head: str, options: ReadOptions, min_columns: int = 1) -> bool:
    with suppress(UsageError):
        header = find_header(head, ",", options)
        return len(header.cells) >= min_columns and (header.first_line == 1 or min_columns == 1)
    return False


def _is_json(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), dict | list)
    return False
