"""JSON Lines, as editors and other programs really save them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.json_text import DECODER, MAX_NESTING, is_deeper, storable
from ovbatch_core.readers import Record
from ovbatch_core.readers.text_file import SURROGATE, TextFile, stray_byte
from ovbatch_core.rows.values import shown

TOO_DEEP = f"nested more than {MAX_NESTING} deep, which is the limit"
TOO_MANY_DIGITS = "holds a number with thousands of digits"

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def read_jsonl(path: Path, encoding: str | None = None) -> Iterator[Record]:
    for number, line in enumerate(TextFile(path, encoding).lines(), 1):
        if text := line.strip():
            yield _parsed(number, text)


def record_of(line: int, text: str, value: Any) -> Record:
    """The record of the value that was parsed from `text`."""
    if (
        len(text) > 2 * MAX_NESTING
        and text.count("[") + text.count("{") > MAX_NESTING
        and is_deeper(value, MAX_NESTING)
    ):
        return Record(line, {}, RowError(ErrorCode.INVALID_JSON, TOO_DEEP))
    if not isinstance(value, dict):
        reason = f"a row must be a JSON object, and this is {storable(shown(value))}"
        return Record(line, {}, RowError(ErrorCode.INVALID_ROW, reason))
    if fault := stray_byte(text) or (_ESCAPED_SURROGATE.search(text) and _lone_surrogate(value)):
        return Record(line, storable(value), fault)
    return Record(line, value)


def syntax_fault(error: json.JSONDecodeError) -> str:
    return error.msg.removesuffix(" at").removesuffix(" starting").lower()


def _parsed(line: int, text: str) -> Record:
    try:
        value, end = DECODER.raw_decode(text)
        if end < len(text):
            raise json.JSONDecodeError("More follows the row", text, len(text) - len(text[end:].lstrip()))
        return record_of(line, text, value)
    except json.JSONDecodeError as error:
        reason = f"not valid JSON at column {error.colno}: {syntax_fault(error)}"
        if text in ("{", "[") or text[error.pos : error.pos + 1] == "{":
            reason += "; if the file's objects do not stand one on each line, pass --input-format json"
        elif error.pos == 0:
            reason = f"not JSON: {storable(shown(text[:100]))}; remove the line, or name the file's --input-format"
    except RecursionError:
        reason = TOO_DEEP
    except ValueError:
        reason = TOO_MANY_DIGITS
    return Record(line, {}, RowError(ErrorCode.INVALID_JSON, reason))


def _lone_surrogate(fields: dict[str, Any]) -> RowError | None:
    for name, value in fields.items():
        if half := SURROGATE.search(json.dumps([name, value], ensure_ascii=False)):
            found = f"{shown(name)} holds {half.group()}, a lone surrogate"
            message = storable(f"{found}: half of a character, as when text is cut inside an emoji")
            return RowError(ErrorCode.INVALID_TEXT, message)
    return None
