"""The records of any input as one Parquet file, in which a client hands a server what is not one file already."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ovbatch_core.domain.read_options import Warn
from ovbatch_core.domain.rows import Record
from ovbatch_core.errors import ErrorCode, RowError, UsageError
from ovbatch_core.json_codec import dump_json
from ovbatch_core.readers.inputs.base import Input, LocalFile
from ovbatch_core.readers.json import parse_line
from ovbatch_core.readers.parquet import read_batches
from ovbatch_core.readers.typed_rows import first_line
from ovbatch_core.scratch import scratch_folder

# The input's typed columns follow these.
_SCHEMA = pa.schema(
    [("ovbatch.line", pa.int64())]
    + [(f"ovbatch.{name}", pa.string()) for name in ("origin", "fields", "error_code", "error_message")]
)
_GROUP_BYTES = 4 * 2**20


class RecordFile(LocalFile):
    def read(self, warn: Warn) -> Iterator[Record]:
        with self.file.open("rb") as stream:
            yield from self._records(stream)

    def _records(self, stream: BinaryIO) -> Iterator[Record]:
        try:
            for batch in read_batches(stream):
                own, typed = batch.select(_SCHEMA.names).cast(_SCHEMA), batch.drop_columns(_SCHEMA.names)
                rows = zip(*own.to_pydict().values(), strict=True)
                for index, (line, origin, fields, code, message) in enumerate(rows):
                    parsed = parse_line(int(line), fields)
                    error = RowError(ErrorCode(code), str(message)) if code else parsed.error
                    yield Record(line, parsed.fields, error, (typed, index), origin=origin)
        except (pa.ArrowException, KeyError, TypeError, ValueError) as error:
            raise UsageError(f"it is no file of records ({first_line(error)})") from None


@contextmanager
def as_upload(source: Input, warn: Warn) -> Iterator[LocalFile]:
    """The input's own file, or else a record file."""
    with scratch_folder() as folder:
        if not isinstance(source, LocalFile):
            write_records(source.records(warn, raw=True), file := folder / "records")
            source = RecordFile(source.name, source.options, file)
        if not source.file.stat().st_size:
            raise UsageError(f"{source.name} has no rows")
        yield source


def write_records(records: Iterable[Record], path: Path) -> None:
    """With no records, the file is empty."""
    with ExitStack() as stack:
        stream, writer = stack.enter_context(path.open("wb")), None
        for batch in _batches(records):
            writer = writer or stack.enter_context(pq.ParquetWriter(stream, batch.schema, compression="zstd"))
            writer.write_batch(batch)


def _batches(records: Iterable[Record]) -> Iterator[pa.RecordBatch]:
    run, size = list[tuple[Record, bytes]](), 0
    for record in records:
        first = run[0][0].typed if run else None
        if size >= _GROUP_BYTES or (first and record.typed and first[0] is not record.typed[0]):
            yield _batch(run)
            run, size = [], 0
        run.append((record, fields := dump_json(record.fields)))
        size += len(fields)
    if run:
        yield _batch(run)


def _batch(run: list[tuple[Record, bytes]]) -> pa.RecordBatch:
    rows = [
        (
            record.line,
            record.origin,
            fields,
            record.error and record.error.code.value,
            record.error and record.error.message,
        )
        for record, fields in run
    ]
    batch = pa.record_batch(list(zip(*rows, strict=True)), schema=_SCHEMA)
    if typed := run[0][0].typed:
        for field, column in zip(typed[0].schema, typed[0].slice(typed[1], len(run)).columns, strict=True):
            batch = batch.append_column(field, column)
    return batch
