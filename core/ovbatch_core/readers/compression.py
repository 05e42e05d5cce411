"""Decompresses gzip and zstd input, recognised by its magic bytes, and refuses decompression bombs."""

import io
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from ovbatch_core.errors import UsageError
from ovbatch_core.scratch import scratch_file

# Prose compresses 3 to 1, and rows that all repeat one long prompt about 100 to 1.
MAX_EXPANSION = 500
ALWAYS_ALLOWED_BYTES = 256 * 2**20

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd)$")


def suffix_of(name: str) -> str:
    """Of the file once it is unpacked, in lower case."""
    return Path(_SUFFIX.sub("", name.lower())).suffix


@contextmanager
def open_seekable(path: Path) -> Iterator[BinaryIO]:
    """For a format that is read from its end, which a compressed stream does not allow."""
    with open_decompressed(path) as stream:
        if stream.seekable():
            yield stream
            return
        with scratch_file() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def open_decompressed(path: Path) -> io.BufferedReader:
    codec = codec_of(path)
    return io.BufferedReader(_Decompressor(path, codec), 2**16) if codec else path.open("rb")


def refuse_bomb(path: Path) -> None:
    """Decompresses just past the limit before any parsing, which would take much longer to get there."""
    if codec_of(path):
        with open_decompressed(path) as stream:
            for _ in range(ALWAYS_ALLOWED_BYTES // 2**20 + 1):
                stream.read(2**20)


def check_expansion(size: int, compressed_size: int, remedy: str) -> None:
    if size > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * compressed_size):
        limit = f"more than {ALWAYS_ALLOWED_BYTES // 2**20} MiB and {MAX_EXPANSION} times its size"
        raise UsageError(f"it unpacks to {limit}, which is the limit; if that is meant, {remedy}")


def codec_of(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(4)
    return next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)


class _Decompressor(io.RawIOBase):
    def __init__(self, path: Path, codec: str) -> None:
        self._codec = codec
        self._file = path.open("rb")
        self._stream = pa.CompressedInputStream(self._file, codec)
        self._size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(buffer)
        except (OSError, pa.ArrowException) as error:
            raise UsageError(f"its {self._codec} data is damaged or cut off ({error})") from None
        self._size += count
        check_expansion(self._size, self._file.tell(), "unpack it first")
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
