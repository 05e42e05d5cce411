"""Reads Parquet."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import Record
from ovbatch_core.readers.compression import check_expansion, open_seekable
from ovbatch_core.readers.typed_rows import records_of, refusing_damage, rows_in_a_batch, with_plain_types

_REMEDY = "save it as JSONL"


def read_parquet(path: Path, options: ReadOptions, _warn: Warn) -> Iterator[Record]:
    with open_seekable(path) as stream, refusing_damage("Parquet"):
        yield from records_of(read_batches(stream), options)


def read_batches(stream: BinaryIO) -> Iterator[pa.RecordBatch]:
    """In bounded memory, however large the row groups are."""
    file_size, size_read = stream.seek(0, io.SEEK_END), 0
    with pq.ParquetFile(stream, buffer_size=2**18, pre_buffer=False) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        check_expansion(sum(group.total_byte_size for group in groups), file_size, _REMEDY)
        for index, group in enumerate(groups):
            # The stated size counts a repeated value once, so the first row is measured as well.
            first = next(file.iter_batches(1, [index], use_threads=False), None)
            row_bytes = max(group.total_byte_size // max(group.num_rows, 1), first.nbytes if first else 0)
            for batch in map(
                with_plain_types, file.iter_batches(rows_in_a_batch(row_bytes), [index], use_threads=False)
            ):
                check_expansion(size_read := size_read + batch.nbytes, file_size, _REMEDY)
                yield batch
