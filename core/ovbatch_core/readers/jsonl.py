"""JSON Lines, as editors and other programs really save them."""

import codecs
import io
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.readers import Record
from ovbatch_core.rows.values import shown

MAX_LINE_CHARACTERS = 32_000_000
MAX_NESTING = 100

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def _finite(spelling: str) -> float | None:
    """pandas and Python write a missing number as NaN, which is no JSON, so it must not reach the output."""
    number = float(spelling)
    return number if math.isfinite(number) else None


_DECODER = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)


def read_jsonl(path: Path) -> Iterator[Record]:
    try:
        with path.open("rb") as raw, _decoded(raw) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise UsageError(f"line {number}: longer than {MAX_LINE_CHARACTERS:,} characters")
                # Files that were joined with cat have a byte-order mark at each seam.
                if text := line.lstrip("\ufeff").strip():
                    yield _record(number, text)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise UsageError(f"cannot read {path}: {error}; save it as UTF-8") from None


def _decoded(raw: io.BufferedReader) -> TextIO:
    start = raw.peek(4)[:4]
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return io.TextIOWrapper(raw, "utf-32")
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return io.TextIOWrapper(raw, "utf-16")
    return io.TextIOWrapper(raw, "utf-8", errors="surrogateescape")


def _record(line: int, text: str) -> Record:
    try:
        value = _DECODER.decode(text)
        if text.count("[") + text.count("{") > MAX_NESTING and _depth(value) > MAX_NESTING:
            raise RecursionError
    except json.JSONDecodeError as error:
        reason = f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at').lower()}"
        return Record(line, {}, RowError(ErrorCode.INVALID_JSON, reason))
    except RecursionError:
        return Record(line, {}, RowError(ErrorCode.INVALID_JSON, f"nested more than {MAX_NESTING} deep"))
    except ValueError:
        return Record(line, {}, RowError(ErrorCode.INVALID_JSON, "holds a number with thousands of digits"))
    if not isinstance(value, dict):
        reason = f"a row must be a JSON object, and this is {_escaped(shown(value))}"
        return Record(line, {}, RowError(ErrorCode.INVALID_ROW, reason))
    if fault := _text_fault(text, value):
        return Record(line, _escaped(value), RowError(ErrorCode.INVALID_TEXT, fault))
    return Record(line, value)


def _text_fault(text: str, fields: dict[str, Any]) -> str | None:
    if not text.isascii() and (stray := _SURROGATE.search(text)):
        byte = ord(stray.group()) & 0xFF
        return f"the byte 0x{byte:02x} at column {stray.start() + 1} is not UTF-8; save the file as UTF-8"
    if _ESCAPED_SURROGATE.search(text):
        for name, value in fields.items():
            if half := _SURROGATE.search(json.dumps([name, value], ensure_ascii=False)):
                found = f"{shown(name)} holds {half.group()}, a lone surrogate"
                return str(_escaped(f"{found}: half of a character, as when text is cut inside an emoji"))
    return None


def _escaped(value: Any) -> Any:
    """The value with each lone surrogate spelt out, so that it can be stored and shown."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_escaped(name): _escaped(entry) for name, entry in value.items()}
    return [_escaped(entry) for entry in value] if isinstance(value, list) else value


def _depth(value: Any) -> int:
    entries = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, entries), default=0) if isinstance(value, dict | list) else 0
