"""A file's bytes, unpacked where it is gzip or zstd, whatever its name says."""

import io
from pathlib import Path
from typing import Any

import pyarrow as pa

from ovbatch_core.errors import UsageError

# Prose packs 3 to 1, and rows that all repeat one long prompt about 100 to 1.
MAX_EXPANSION = 500
ANY_EXPANSION_BYTES = 256 * 2**20

_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_OTHER_FILES = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV",
    b"\xfd7zXZ\0": "packed with xz; unpack it, or use gzip or zstd",
    b"BZh91AY": "packed with bzip2; unpack it, or use gzip or zstd",
    b"%PDF-": "a PDF; extract its text first",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"SQLite format 3\0": "a SQLite database; export a table as CSV",
}


def open_unpacked(path: Path) -> io.BufferedReader:
    codec = _codec(path)
    return io.BufferedReader(_Unpacked(path, codec), 2**16) if codec else path.open("rb")


def is_packed(path: Path) -> bool:
    return _codec(path) is not None


def refuse_unreadable(path: Path) -> None:
    """Finds a bomb, or a kind of file that has no rows, before any time goes into parsing."""
    with open_unpacked(path) as stream:
        start = stream.read(512)
        if start[257:262] == b"ustar" and b"\0" in start:
            raise UsageError("it is a tar archive; unpack it")
        for magic, kind in _OTHER_FILES.items():
            if start.startswith(magic):
                raise UsageError(f"it is {kind}")
        for _ in range(ANY_EXPANSION_BYTES // 2**20 if is_packed(path) else 0):
            stream.read(2**20)


def check_expansion(unpacked: int, packed: int, remedy: str) -> None:
    if unpacked > max(ANY_EXPANSION_BYTES, MAX_EXPANSION * packed):
        limit = f"more than {ANY_EXPANSION_BYTES // 2**20} MiB and {MAX_EXPANSION} times its size"
        raise UsageError(f"it unpacks to {limit}, which is the limit; if that is meant, {remedy}")


def _codec(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(4)
    return next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)


class _Unpacked(io.RawIOBase):
    def __init__(self, path: Path, codec: str) -> None:
        self._codec = codec
        self._packed = path.open("rb")
        self._stream = pa.CompressedInputStream(self._packed, codec)
        self._size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(buffer)
        except (OSError, pa.ArrowException) as error:
            raise UsageError(f"its {self._codec} data is damaged or cut off ({error})") from None
        self._size += count
        check_expansion(self._size, self._packed.tell(), "unpack it first")
        return count

    def close(self) -> None:
        self._packed.close()
        super().close()
