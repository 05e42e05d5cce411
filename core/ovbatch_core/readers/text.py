"""Decodes a file into lines of text, and reads the format that has one row a line."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import MAX_ROW_CHARACTERS, Record
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.json_codec import escape_surrogates
from ovbatch_core.readers.compression import open_decompressed

SURROGATE = re.compile("[\ud800-\udfff]")

_HEAD_CHARACTERS = 2**18
_BLOCK_CHARACTERS = 2**16


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None

    def open(self) -> io.TextIOWrapper:
        """Line endings are kept. A byte that is not UTF-8 becomes a surrogate, so that only its row fails."""
        with open_decompressed(self.path) as raw:
            encoding: str = json.detect_encoding(raw.read(4))  # UTF-8, UTF-16 or UTF-32
        # These three mean that the file has a byte-order mark, which takes precedence over --encoding.
        if self.encoding is not None and encoding not in ("utf-8-sig", "utf-16", "utf-32"):
            encoding = _codec_name(self.encoding)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        return io.TextIOWrapper(open_decompressed(self.path), encoding, errors, newline="")

    def head(self) -> str:
        with self.open() as stream:
            return stream.read(_HEAD_CHARACTERS).lstrip("\ufeff")

    def lines(self) -> Iterator[str]:
        return chain.from_iterable(self.blocks())

    def blocks(self) -> Iterator[list[str]]:
        """Runs of whole lines."""
        with self.open() as stream:
            count = 0
            while text := stream.read(_BLOCK_CHARACTERS):
                text += stream.readline(MAX_ROW_CHARACTERS + 2)
                lines = io.StringIO(text, newline="").readlines()
                count += len(lines)
                is_too_long = len(lines[-1].rstrip("\r\n")) > MAX_ROW_CHARACTERS
                # DOS ends a file with Ctrl-Z, and files joined with cat each bring their byte-order mark.
                if is_too_long or lines[-1] == "\x1a":
                    lines.pop()
                yield [line.lstrip("\ufeff") for line in lines] if "\ufeff" in text else lines
                if is_too_long:
                    raise row_too_long(count)


def read_text(path: Path, options: ReadOptions, _warn: Warn) -> Iterator[Record]:
    for number, line in enumerate(TextFile(path, options.encoding).lines(), 1):
        if line.strip():
            text = line.rstrip("\r\n")
            error = decoding_error(text)
            yield Record(number, {"text": escape_surrogates(text) if error else text}, error)


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)  # codecs.lookup also finds codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise UsageError(f"--encoding {encoding} is unknown; try cp1252, latin-1 or shift_jis") from None
    return codecs.lookup(encoding).name


def row_too_long(line: int) -> UsageError:
    return UsageError(f"line {line}: a row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it")


def decoding_error(text: str) -> RowError | None:
    if text.isascii() or not (stray := SURROGATE.search(text)):
        return None
    found = f"the byte 0x{ord(stray.group()) & 0xFF:02x} is not UTF-8"
    return RowError(ErrorCode.INVALID_TEXT, f"{found}; name the file's encoding, as in --encoding cp1252")
