"""Loads results into a table of the user's database, updating the rows that have the same `custom_id`."""

import logging
import tempfile
from collections.abc import Collection, Iterator
from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ovbatch_core.errors import UsageError
from ovbatch_core.writers.destination import Output, Write
from ovbatch_core.writers.sql.dialects import open_target
from ovbatch_core.writers.sql.merge import Load, LoadCounts, result_names
from ovbatch_core.writers.sql.vectors import MODEL_COLUMN, with_model_column

log = logging.getLogger(__name__)

_BATCH_ROWS = 1024


class TableOutput(Output):
    """It loads from Parquet, so a remote job's results come the same way as a local one's."""

    def __init__(
        self,
        name: str,
        url: str,
        *,
        changed_only: bool = False,
        mix_models: bool = False,
        kept_columns: Collection[str] = (),
    ) -> None:
        super().__init__(None, changed_only=changed_only)
        self.format = "parquet"
        self._name, self._url = name, url
        self._mix_models, self._kept_columns = mix_models, kept_columns
        if not all(name.split(".")) or not name.isprintable():
            raise UsageError(f"--to-table {name!r} must be a table's name, or SCHEMA.NAME")
        with open_target(url) as target:
            if (present := target.columns_of(name)) and "custom_id" not in present:
                raise UsageError(f"{self} in {target.location} has no column custom_id; name another table")

    def __str__(self) -> str:
        return f"the table {self._name}"

    def _deliver(self, write: Write) -> None:
        with tempfile.TemporaryFile() as stream:
            write(stream)
            stream.seek(0)
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            with closing(file), open_target(self._url) as target:
                schema = self._as_rows(file.schema_arrow.empty_table()).schema
                load = Load(target, self._name, schema, in_chunks=_is_in_chunks(file.schema_arrow))
                counts = load.run(map(self._as_rows, _batches(file)), mix_models=self._mix_models)
        self._report(counts, target.location)

    def _as_rows(self, results: pa.Table) -> pa.Table:
        """A row with no id gets one from its job, so that loading twice adds nothing."""
        provenance = {name.decode(): value.decode() for name, value in results.schema.metadata.items()}
        carried = set(results.column_names) - set(result_names(results.schema))
        if unknown := sorted(set(self._kept_columns) - carried):
            raise UsageError(f"--keep-column takes a column that the job carries from its input, not {unknown[0]!r}")
        # An input that was read from such a table has the model column too, which describes its earlier vectors.
        rows = results.drop_columns(list(carried & {*self._kept_columns, MODEL_COLUMN}))
        own_ids = pc.binary_join_element_wise(provenance["ovbatch.job"], rows["row"].cast(pa.string()), "/")
        rows = rows.set_column(1, "custom_id", pc.coalesce(rows["custom_id"], own_ids))
        if _is_in_chunks(rows.schema):
            rows = _explode_chunks(rows)
        return with_model_column(rows, provenance) if "embedding" in result_names(rows.schema) else rows

    def _report(self, counts: LoadCounts, location: str) -> None:
        log.info("Loaded %s rows into %s in %s.", f"{counts.loaded:,}", self, location)
        for count, what in [
            (counts.duplicates, "rows are left out, as another row has the same custom_id."),
            (counts.failed_and_kept, "rows failed in the job, and keep their earlier values in the table."),
            (counts.failed_and_left_out, "rows failed in the job, and are left out, as a column takes no null."),
        ]:
            if count:
                log.warning("%s %s", f"{count:,}", what)
        if counts.changed:
            columns = ", ".join(f"{name!r} ({count:,} rows)" for name, count in counts.changed.items())
            log.info("The input has changed the values of %s; --keep-column leaves a column alone.", columns)


def _batches(file: pq.ParquetFile) -> Iterator[pa.Table]:
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
            yield pa.table(batch)


def _is_in_chunks(schema: pa.Schema) -> bool:
    return bool(schema.names[2] == "chunks")


def _explode_chunks(results: pa.Table) -> pa.Table:
    """An index of vectors needs one row for each. A text that failed keeps one row, with no vector."""
    chunks = results["chunks"].combine_chunks()
    row_indexes, numbers, chunk_indexes, taken = list[int](), list[int](), list[int | None](), 0
    for row_index, count in enumerate(pc.list_value_length(chunks).to_pylist()):
        row_indexes += [row_index] * (count or 1)
        numbers += range(count or 1)
        chunk_indexes += range(taken, taken + count) if count else [None]
        taken += count or 0
    start, end, embedding = chunks.flatten().take(pa.array(chunk_indexes, pa.int64())).flatten()
    added = {"chunk": pa.array(numbers, pa.int64()), "chunk_start": start, "chunk_end": end, "embedding": embedding}
    rows = results.drop_columns("chunks").take(pa.array(row_indexes, pa.int64()))
    for position, (name, column) in enumerate(added.items(), 2):
        rows = rows.add_column(position, name, column)
    return rows
