"""JSON Lines and JSON arrays, as editors and other programs really save them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ovbatch_core.domain.rows import MAX_ROW_CHARACTERS, Record
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.json_codec import DECODER, MAX_NESTING, is_deeper, storable
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers.text import SURROGATE, TextFile, stray_byte, too_long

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
        reason = f"a row must be a JSON object, and this is {storable(quote_value(value))}"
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
            reason = (
                f"not JSON: {storable(quote_value(text[:100]))}; remove the line, or name the file's --input-format"
            )
    except RecursionError:
        reason = TOO_DEEP
    except ValueError:
        reason = TOO_MANY_DIGITS
    return Record(line, {}, RowError(ErrorCode.INVALID_JSON, reason))


def _lone_surrogate(fields: dict[str, Any]) -> RowError | None:
    for name, value in fields.items():
        if half := SURROGATE.search(json.dumps([name, value], ensure_ascii=False)):
            found = f"{quote_value(name)} holds {half.group()}, a lone surrogate"
            message = storable(f"{found}: half of a character, as when text is cut inside an emoji")
            return RowError(ErrorCode.INVALID_TEXT, message)
    return None


_CHUNK_CHARACTERS = 2**18
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
# More than any word or escape of JSON, so a fault further from the buffer's end is not the cut's doing.
_MARGIN = 16


def read_json(file: TextFile) -> Iterator[Record]:
    """Nothing shows where the next row begins after a fault of syntax, so that refuses the file."""
    with file.open() as stream:
        stream.reconfigure(newline=None)
        cursor = _Cursor(stream)
        while cursor.peek():
            if cursor.skip("["):
                yield from _entries(cursor)
            else:
                yield cursor.record()
            cursor.skip(",")


def _entries(cursor: "_Cursor") -> Iterator[Record]:
    while not cursor.skip("]"):
        if not cursor.peek():
            raise UsageError(f"line {cursor.line}: the array has no end; the file may be cut off")
        yield cursor.record()
        if not cursor.skip(",") and cursor.peek() not in ("]", ""):
            raise UsageError(f"line {cursor.line}: not valid JSON: a comma is missing between two rows")


class _Cursor:
    def __init__(self, stream: TextIO) -> None:
        self.line = 1
        self._stream = stream
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is no white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move_to(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def record(self) -> Record:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos + _MARGIN > len(self._text)
                if may_be_cut and self._read_more():
                    continue
                self._move_to(error.pos)
                raise UsageError(f"line {self.line}: not valid JSON: {syntax_fault(error)}") from None
            except (RecursionError, ValueError) as error:
                reason = TOO_DEEP if isinstance(error, RecursionError) else TOO_MANY_DIGITS
                raise UsageError(f"line {self.line}: {reason}") from None
            # A number that is cut off still parses.
            if not (isinstance(value, int | float) and end + _MARGIN > len(self._text) and self._read_more()):
                record = record_of(self.line, self._text[self._at : end], value)
                self._move_to(end)
                return record

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held >= MAX_ROW_CHARACTERS:
            raise too_long(self.line)
        # Doubling keeps the repeated parsing of a long row linear.
        more = self._stream.read(min(max(_CHUNK_CHARACTERS, held), MAX_ROW_CHARACTERS - held))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
