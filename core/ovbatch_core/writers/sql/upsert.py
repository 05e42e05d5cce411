"""Loads results into a table of the user's database, updating the rows that have the same `custom_id`."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, closing, suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ovbatch_core.domain.jobs import TableDestination
from ovbatch_core.errors import OvbatchError, UsageError
from ovbatch_core.scratch import scratch_file
from ovbatch_core.settings import Settings
from ovbatch_core.user_database import DatabaseUrl
from ovbatch_core.writers.arrow import empty_table
from ovbatch_core.writers.destination import Output, Write
from ovbatch_core.writers.sql.dialects import open_target
from ovbatch_core.writers.sql.dialects.base import Target
from ovbatch_core.writers.sql.merge import OWN_COLUMNS, Load, LoadCounts, result_names
from ovbatch_core.writers.sql.vectors import with_model_column

log = logging.getLogger(__name__)

_BATCH_ROWS = 1024


class TableOutput(Output):
    """It loads from Parquet, so a remote job's results come the same way as a local one's."""

    is_table = True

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
        self.name, self._url = name, url
        self._mix_models, self._kept_columns = mix_models, kept_columns
        with self.open() as target:
            check_table(target, name)

    @classmethod
    def of(cls, table: TableDestination, settings: Settings, *, changed_only: bool = False) -> "TableOutput":
        choices = {"mix_models": table.mix_models, "changed_only": changed_only}
        return cls(table.name, url_of(table, settings), kept_columns=table.kept_columns, **choices)

    def __str__(self) -> str:
        return f"the table {self.name}"

    def open(self) -> AbstractContextManager[Target]:
        return open_target(self._url)

    def load(self, target: Target, schema: pa.Schema, results: Iterable[pa.Table]) -> LoadCounts:
        load = Load(target, self.name, self._as_rows(empty_table(schema)).schema, in_chunks=_is_in_chunks(schema))
        return load.run(map(self._as_rows, results), mix_models=self._mix_models)

    def _deliver(self, write: Write) -> None:
        with scratch_file() as stream:
            write(stream)
            stream.seek(0)
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            with closing(file), self.open() as target:
                counts = self.load(target, file.schema_arrow, _batches(file))
        self.report(counts)

    def _as_rows(self, results: pa.Table) -> pa.Table:
        """A row with no id gets one from its job, so that loading twice adds nothing."""
        provenance = {name.decode(): value.decode() for name, value in results.schema.metadata.items()}
        carried = set(results.column_names) - set(result_names(results.schema))
        if unknown := sorted(set(self._kept_columns) - carried):
            raise UsageError(f"--keep-column takes a column that the job carries from its input, not {unknown[0]!r}")
        # An input that was read from such a table has ovbatch's own columns too, which describe earlier results.
        rows = results.drop_columns(list(carried & {*self._kept_columns, *OWN_COLUMNS}))
        own_ids = pc.binary_join_element_wise(provenance["ovbatch.job"], rows["row"].cast(pa.string()), "/")
        rows = rows.set_column(1, "custom_id", pc.coalesce(rows["custom_id"], own_ids))
        if _is_in_chunks(rows.schema):
            rows = _explode_chunks(rows)
        return with_model_column(rows, provenance) if "embedding" in result_names(rows.schema) else rows

    def report(self, counts: LoadCounts) -> None:
        log.info("Loaded %s rows into %s in %s.", f"{counts.loaded:,}", self, DatabaseUrl(self._url, "--to-url"))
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
        with suppress(OvbatchError), self.open() as target:  # the rows are loaded, so an outage is no failure
            suggest_search(target, self.name)


def url_of(table: TableDestination, settings: Settings) -> str:
    if table.url is None and settings.url and not settings.database_url:
        raise UsageError("with OVBATCH_URL set, --to-table needs --to-url")
    return table.url or settings.own_database_url


def check_table(target: Target, name: str) -> None:
    if not all(name.split(".")) or not name.isprintable():
        raise UsageError(f"--to-table {name!r} must be a table's name, or SCHEMA.NAME")
    if (present := target.columns_of(name)) and "custom_id" not in present:
        raise UsageError(f"the table {name} in {target.location} has no column custom_id; name another table")


def suggest_search(target: Target, name: str) -> None:
    if statements := target.search_statements(name):
        purpose = "To index it and try a search:" if len(statements) > 1 else "To try a search:"
        log.info("%s", "\n  ".join([purpose, *statements]))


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
