"""Parquet files in storage, with every byte checked before it is parsed.

Parquet's own checksums leave out the page headers and the footer. Ours go in a gap that other readers skip:

    row groups | a checksum of each | one of the path and the footer | _MARK | footer
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ovbatch_core.errors import DamagedError
from ovbatch_core.storage.blobs import Storage

# It is a key in the footer too, so that damage to one copy cannot pass a file off as format 1, which has no checksums.
_MARK = b"ovbatch.checksums"
_CHECKSUM_BYTES = 4
_ENDING_BYTES = 8  # the footer's length, and PAR1


def write_parquet(storage: Storage, path: str, row_groups: Sequence[pa.Table], **options: Any) -> None:
    buffer = pa.BufferOutputStream()
    with pq.ParquetWriter(buffer, row_groups[0].schema, **options) as writer:
        for row_group in row_groups:
            writer.write_table(row_group)
        writer.add_key_value_metadata({_MARK: "crc32"})
    content = buffer.getvalue().to_pybytes()
    footer_start = len(content) - _footer_bytes(content[-_ENDING_BYTES:])
    footer = content[footer_start:]
    starts = _starts(_metadata(footer))
    checksums = [_checksum(content[start:end]) for start, end in pairwise([*starts, footer_start])]
    parts = (content[:footer_start], *checksums, _checksum(path.encode() + footer), _MARK, footer)
    storage.write(path, pa.py_buffer(b"".join(parts)))


@contextmanager
def open_parquet(storage: Storage, path: str, row_group: int | None = None) -> Iterator[pq.ParquetFile]:
    """The file, or one row group of it, in memory. So whatever fails while it is read is damage, not an outage."""
    try:
        with storage.open(path) as file:
            content, metadata = _checked_content(file, path, row_group)
        yield pq.ParquetFile(pa.BufferReader(content), metadata=metadata)
    except MemoryError:
        raise
    except (OSError, pa.ArrowException, ValueError, LookupError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise DamagedError(f"{storage.location}/{path} is damaged ({reason})") from error


def has_checksums(file: pq.ParquetFile) -> bool:
    return _MARK in (file.metadata.metadata or {})


def _checked_content(file: pa.NativeFile, path: str, row_group: int | None) -> tuple[pa.Buffer, pq.FileMetaData]:
    """As long as the file, since the footer's offsets count from its start. What is not wanted stays zero."""
    content = file.read_buffer() if row_group is None else pa.py_buffer(np.zeros(file.size(), np.uint8))
    size = len(content)

    def fetch(start: int, end: int) -> memoryview:
        if not 0 <= start <= end <= size:
            raise ValueError("it is cut short, or its footer is wrong")
        part = memoryview(content).cast("B")[start:end]
        if row_group is not None:
            part[:] = file.read_at(end - start, start)
        return part

    before_footer = _CHECKSUM_BYTES + len(_MARK)
    footer_start = size - _footer_bytes(bytes(fetch(size - _ENDING_BYTES, size)))
    tail = bytes(fetch(footer_start - before_footer, size))
    footer, is_checked = tail[before_footer:], _MARK in tail
    if is_checked and tail[:before_footer] != _checksum(path.encode() + footer) + _MARK:
        raise ValueError("its footer does not match its checksum")
    metadata = _metadata(footer)
    starts = _starts(metadata)
    data_end = footer_start - (before_footer + _CHECKSUM_BYTES * len(starts) if is_checked else 0)
    spans = list(pairwise([*starts, data_end]))
    for index in range(len(spans)) if row_group is None else [row_group]:
        data, place = fetch(*spans[index]), data_end + _CHECKSUM_BYTES * index
        if is_checked and _checksum(data) != fetch(place, place + _CHECKSUM_BYTES):
            raise ValueError(f"row group {index} does not match its checksum")
    return content, metadata


def _footer_bytes(ending: bytes) -> int:
    return int.from_bytes(ending[:4], "little") + _ENDING_BYTES


def _metadata(footer: bytes) -> pq.FileMetaData:
    try:
        return pq.read_metadata(pa.BufferReader(footer))
    except (OSError, pa.ArrowException) as error:
        raise ValueError("its footer cannot be read") from error  # Storage would report an OSError as an outage


def _starts(metadata: pq.FileMetaData) -> list[int]:
    """Where each row group begins. The first includes the file's magic bytes."""
    columns = (metadata.row_group(index).column(0) for index in range(1, metadata.num_row_groups))
    return [0, *(column.dictionary_page_offset or column.data_page_offset for column in columns)]


def _checksum(content: bytes | memoryview) -> bytes:
    """CRC-32, as in Parquet and zip. An export reads each byte twice, and SHA-256 would double its time."""
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")
