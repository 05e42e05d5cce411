"""A JSON array of rows, or objects that follow each other in any layout, read without holding the file."""

import json
import re
from collections.abc import Iterator
from typing import TextIO

from ovbatch_core.errors import UsageError
from ovbatch_core.json_text import DECODER
from ovbatch_core.readers import MAX_ROW_CHARACTERS, Record
from ovbatch_core.readers.jsonl import TOO_DEEP, TOO_MANY_DIGITS, record_of, syntax_fault
from ovbatch_core.readers.text_file import TextFile, too_long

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
