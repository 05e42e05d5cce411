"""A file as text: its encoding, its lines, and the bytes in them that are no text."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ovbatch_core.domain.rows import MAX_ROW_CHARACTERS
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.readers.compression import open_unpacked

SURROGATE = re.compile("[\ud800-\udfff]")

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# With no mark, wide text shows by the zeros beside its first ASCII characters.
_UNMARKED = {
    rb"(?:[^\0]\0\0\0){2}": "utf-32-le",
    rb"(?:\0\0\0[^\0]){2}": "utf-32-be",
    rb"(?:[^\0]\0){3}": "utf-16-le",
    rb"(?:\0[^\0]){3}": "utf-16-be",
}
_HEAD_CHARACTERS = 2**18


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None

    def open(self) -> io.TextIOWrapper:
        """Line ends stay as they are. A byte that is not UTF-8 becomes a surrogate, so that it costs one row only."""
        with open_unpacked(self.path) as raw:
            encoding = self._encoding(raw.read(8))
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        return io.TextIOWrapper(open_unpacked(self.path), encoding, errors, newline="")

    def head(self) -> str:
        with self.open() as stream:
            return stream.read(_HEAD_CHARACTERS).lstrip("\ufeff")

    def lines(self) -> Iterator[str]:
        with self.open() as stream:
            for number, line in enumerate(iter(partial(stream.readline, MAX_ROW_CHARACTERS + 2), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS and len(line.rstrip("\r\n")) > MAX_ROW_CHARACTERS:
                    raise too_long(number)
                # DOS ends a file with Ctrl-Z, and files that were joined with cat have a mark at each seam.
                if line != "\x1a":
                    yield line.lstrip("\ufeff")

    def _encoding(self, start: bytes) -> str:
        if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
            return marked
        if self.encoding is None:
            return next((name for zeros, name in _UNMARKED.items() if re.match(zeros, start)), "utf-8")
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            raise UsageError(f"--encoding {self.encoding} is unknown; try cp1252, latin-1 or shift_jis") from None
        return codecs.lookup(self.encoding).name


def too_long(line: int) -> UsageError:
    return UsageError(f"line {line}: a row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it")


def stray_byte(text: str) -> RowError | None:
    if text.isascii() or not (stray := SURROGATE.search(text)):
        return None
    found = f"the byte 0x{ord(stray.group()) & 0xFF:02x} is not UTF-8"
    return RowError(ErrorCode.INVALID_TEXT, f"{found}; name the file's encoding, as in --encoding cp1252")
