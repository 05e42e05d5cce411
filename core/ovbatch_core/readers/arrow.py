"""Reads Arrow's IPC formats: the file, also known as Feather, and the stream that Hugging Face's datasets save."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import Record
from ovbatch_core.readers.compression import check_expansion, open_seekable
from ovbatch_core.readers.typed_rows import records_of, refusing_damage, rows_in_a_batch, with_plain_types

_REMEDY = "save it as JSONL"


def read_arrow(path: Path, options: ReadOptions, _warn: Warn) -> Iterator[Record]:
    with open_seekable(path) as stream, refusing_damage("Arrow"):
        yield from records_of(read_batches(stream), options)


def read_batches(stream: BinaryIO) -> Iterator[pa.RecordBatch]:
    """Each of the file's own batches is in memory whole, and is passed on in slices."""
    file_size, size_read = stream.seek(0, io.SEEK_END), 0
    for stored in _stored_batches(stream):
        check_expansion(stored.nbytes, file_size, _REMEDY)
        rows = rows_in_a_batch(max(stored.nbytes // max(len(stored), 1), with_plain_types(stored[:1]).nbytes))
        for start in range(0, len(stored), rows):
            batch = with_plain_types(stored[start : start + rows])
            check_expansion(size_read := size_read + batch.nbytes, file_size, _REMEDY)
            yield batch


def _stored_batches(stream: BinaryIO) -> Iterator[pa.RecordBatch]:
    stream.seek(0)
    is_file_format = stream.read(6) == b"ARROW1"
    stream.seek(0)
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if not is_file_format:
        yield from pa.ipc.open_stream(stream, options=options)
    else:
        file = pa.ipc.open_file(stream, options=options)
        yield from map(file.get_batch, range(file.num_record_batches))
