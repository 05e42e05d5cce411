"""Results as one Parquet file."""

from typing import BinaryIO

import pyarrow.parquet as pq

from ovbatch_core.jobs.export import Export
from ovbatch_core.writers.arrow import VECTOR_FIELDS, ResultTables


def write_parquet(export: Export, stream: BinaryIO) -> None:
    tables = ResultTables(export)
    # Dictionary encoding and statistics are of no use for vectors, and cost time.
    others = [name for name in tables.schema.names if name not in VECTOR_FIELDS]
    with pq.ParquetWriter(
        stream, tables.schema, compression="zstd", use_dictionary=others, write_statistics=others
    ) as writer:
        for table in tables:
            writer.write_table(table)
