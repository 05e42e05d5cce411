"""Records that are not a job's results, in any of the output formats."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ovbatch_core.domain.rows import Fields
from ovbatch_core.json_codec import DECODER
from ovbatch_core.writers.column_types import ColumnType, coerce_to_type, to_columns
from ovbatch_core.writers.csv import csv_line
from ovbatch_core.writers.jsonl import json_line

_BATCH_ROWS = 1024


class RecordWriter:
    """Keeps the records in a temporary file, since a table's columns must be known before its first row."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)

    def close(self) -> None:
        self._file.close()

    def add(self, record: Fields) -> None:
        self._file.write(json_line(record))

    def write(self, stream: BinaryIO, output_format: str, example: Fields) -> None:
        """`example` has the first columns, which a table with no rows also gets, and a value of each one's type."""
        if output_format == "jsonl":
            self._file.seek(0)
            stream.writelines(self._file)
            return
        types = defaultdict[str, ColumnType](ColumnType)
        for batch in itertools.chain([[example]], self._batches()):
            for name, values in to_columns(batch).items():
                types[name].observe(values)
        if output_format == "csv":
            stream.write(csv_line(types))
            stream.writelines(csv_line(map(record.get, types)) for batch in self._batches() for record in batch)
            return
        row_type = pa.struct({name: kind.arrow_type() for name, kind in types.items()})
        with pq.ParquetWriter(stream, pa.schema(row_type), compression="zstd") as writer:
            for batch in self._batches():
                rows = pa.array([coerce_to_type(record, row_type) for record in batch], row_type)
                writer.write_batch(pa.RecordBatch.from_struct_array(rows))

    def _batches(self) -> Iterator[list[Fields]]:
        self._file.seek(0)
        while lines := list(itertools.islice(self._file, _BATCH_ROWS)):
            yield [DECODER.decode(line.decode()) for line in lines]
