"""Results as one Parquet file."""

from collections.abc import Iterable
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ovbatch_core.jobs.export import Export
from ovbatch_core.writers.arrow import VECTOR_FIELDS
from ovbatch_core.writers.columnar.embeddings import tables_of

# Each write to a Python stream waits for the GIL.
_BUFFER_BYTES = 2**23
_PAGES = {"write_batch_size": 2**16, "data_page_size": 2**18}  # vectors are encoded a sixth faster than by default


def write_parquet(export: Export, stream: BinaryIO) -> None:
    tables = tables_of(export)
    write_tables(tables.schema, tables, stream)


def write_tables(schema: pa.Schema, tables: Iterable[pa.Table], stream: BinaryIO) -> None:
    """Dictionaries and statistics are of no use for vectors, and zstd doubles their time to save a few percent."""
    others = [name for name in schema.names if name not in VECTOR_FIELDS]
    codecs = {path: "none" if path.partition(".")[0] in VECTOR_FIELDS else "zstd" for path in _column_paths(schema)}
    buffered = pa.BufferedOutputStream(pa.PythonFile(stream, "w"), _BUFFER_BYTES)
    try:
        with pq.ParquetWriter(
            buffered, schema, compression=codecs, use_dictionary=others, write_statistics=others, **_PAGES
        ) as writer:
            for table in tables:
                writer.write_table(table)
    finally:
        buffered.detach()


def _column_paths(schema: pa.Schema) -> list[str]:
    """Parquet's names for the leaves of nested columns."""
    pq.write_metadata(schema, empty := pa.BufferOutputStream())
    return [column.path for column in pq.read_metadata(pa.BufferReader(empty.getvalue())).schema]
