"""Reads JSON Lines, and JSON files that hold an array of objects or objects one after another."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import orjson

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import MAX_ROW_CHARACTERS, Fields, Record, records_from
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.json_codec import DECODER, MAX_NESTING, escape_surrogates, is_deeper, may_hold_long_integer
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.readers.text import SURROGATE, TextFile, decoding_error, row_too_long

_TOO_DEEP = f"nested more than {MAX_NESTING} deep, which is the limit"
_TOO_MANY_DIGITS = "holds a number with thousands of digits"
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
_CHUNK_CHARACTERS = 2**18
# Longer than any JSON keyword or escape, so an error further from the buffer's end is not caused by the cut there.
_MARGIN = 16


def read_jsonl(path: Path, options: ReadOptions, _warn: Warn) -> Iterator[Record]:
    first = 1
    for block in TextFile(path, options.encoding).blocks():
        if objects := _flat_objects(block):
            yield from records_from(first, objects)
        else:
            yield from (parse_line(number, text) for number, text in enumerate(map(str.strip, block), first) if text)
        first += len(block)


def _flat_objects(lines: list[str]) -> list[Fields] | None:
    """The quick way, for lines that all are objects with nothing to report."""
    try:
        objects = list(map(orjson.loads, lines))  # it refuses NaN and surrogates
    except orjson.JSONDecodeError:
        return None
    long_lines = (line for line in lines if len(line) > 2 * MAX_NESTING)
    if set(map(type, objects)) != {dict} or any(map(_may_be_too_deep, long_lines)):
        return None
    return None if may_hold_long_integer("".join(lines).encode()) else objects


def _may_be_too_deep(text: str) -> bool:
    return len(text) > 2 * MAX_NESTING and text.count("[") + text.count("{") > MAX_NESTING


def read_json(path: Path, options: ReadOptions, _warn: Warn) -> Iterator[Record]:
    """A syntax error refuses the whole file, since nothing shows where the next row begins."""
    with TextFile(path, options.encoding).open() as stream:
        stream.reconfigure(newline=None)
        parser = _StreamParser(stream)
        while parser.peek():
            if parser.skip("["):
                yield from parser.array_records()
            else:
                yield parser.record()
            parser.skip(",")


def _to_record(line: int, text: str, value: Any) -> Record:
    """The record of the value that was parsed from `text`."""
    if _may_be_too_deep(text) and is_deeper(value, MAX_NESTING):
        return Record(line, {}, RowError(ErrorCode.INVALID_JSON, _TOO_DEEP))
    if not isinstance(value, dict):
        reason = f"a row must be a JSON object, and this is {escape_surrogates(quote_value(value))}"
        return Record(line, {}, RowError(ErrorCode.INVALID_ROW, reason))
    if error := decoding_error(text) or (_ESCAPED_SURROGATE.search(text) and _lone_surrogate(value)):
        return Record(line, escape_surrogates(value), error)
    return Record(line, value)


def _syntax_error(error: json.JSONDecodeError) -> str:
    return error.msg.removesuffix(" at").removesuffix(" starting").lower()


def parse_line(line: int, text: str) -> Record:
    try:
        value, end = DECODER.raw_decode(text)
        if end < len(text):
            raise json.JSONDecodeError("More follows the row", text, len(text) - len(text[end:].lstrip()))
        return _to_record(line, text, value)
    except json.JSONDecodeError as error:
        reason = f"not valid JSON at column {error.colno}: {_syntax_error(error)}"
        if text in ("{", "[") or text[error.pos : error.pos + 1] == "{":
            reason += "; if the file's objects do not stand one on each line, pass --input-format json"
        elif error.pos == 0:
            start = escape_surrogates(quote_value(text[:100]))
            reason = f"not JSON: {start}; remove the line, or name the file's --input-format"
    except RecursionError:
        reason = _TOO_DEEP
    except ValueError:
        reason = _TOO_MANY_DIGITS
    return Record(line, {}, RowError(ErrorCode.INVALID_JSON, reason))


def _lone_surrogate(fields: dict[str, Any]) -> RowError | None:
    for name, value in fields.items():
        if half := SURROGATE.search(json.dumps([name, value], ensure_ascii=False)):
            found = f"{quote_value(name)} holds {half.group()}, a lone surrogate"
            message = escape_surrogates(f"{found}: half of a character, as when text is cut inside an emoji")
            return RowError(ErrorCode.INVALID_TEXT, message)
    return None


class _StreamParser:
    """Feeds the standard library's decoder one row at a time, and counts lines.

    ijson cannot do this job: it gives no line numbers, and stops at NaN, a trailing comma or an undecodable byte.
    """

    def __init__(self, stream: TextIO) -> None:
        self._line = 1
        self._stream = stream
        self._text = ""
        self._position = 0

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._move_to(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._position += 1
        return found

    def array_records(self) -> Iterator[Record]:
        while not self.skip("]"):
            if not self.peek():
                raise UsageError(f"line {self._line}: the array has no end; the file may be cut off")
            yield self.record()
            if not self.skip(",") and self.peek() not in ("]", ""):
                raise UsageError(f"line {self._line}: not valid JSON: a comma is missing between two rows")

    def record(self) -> Record:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos + _MARGIN > len(self._text)
                if may_be_cut and self._read_more():
                    continue
                self._move_to(error.pos)
                rest = self._text[error.pos : error.pos + 40].partition("\n")[0]
                found = f" at {escape_surrogates(quote_value(rest))}" if rest else ""
                raise UsageError(f"line {self._line}: not valid JSON: {_syntax_error(error)}{found}") from None
            except (RecursionError, ValueError) as error:
                reason = _TOO_DEEP if isinstance(error, RecursionError) else _TOO_MANY_DIGITS
                raise UsageError(f"line {self._line}: {reason}") from None
            # A number that is cut off still parses.
            if not (isinstance(value, int | float) and end + _MARGIN > len(self._text) and self._read_more()):
                record = _to_record(self._line, self._text[self._position : end], value)
                self._move_to(end)
                return record

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        buffered = len(self._text) - self._position
        if buffered >= MAX_ROW_CHARACTERS:
            raise row_too_long(self._line)
        # Doubling keeps the repeated parsing of a long row linear.
        more = self._stream.read(min(max(_CHUNK_CHARACTERS, buffered), MAX_ROW_CHARACTERS - buffered))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
