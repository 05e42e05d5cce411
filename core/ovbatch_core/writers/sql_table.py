"""Results loaded into a table of the user's database, where they replace the rows that have the same `custom_id`."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ovbatch_core.errors import UsageError
from ovbatch_core.writers.output import Output, Write
from ovbatch_core.writers.sql_targets import Target, open_target, quoted

log = logging.getLogger(__name__)

_STAGING = "ovbatch_staging"
_BATCH_ROWS = 1024


class TableOutput(Output):
    """It loads from Parquet, so a remote job's results come the same way as a local one's."""

    def __init__(self, name: str, url: str, *, changed_only: bool = False) -> None:
        super().__init__(None, changed_only=changed_only)
        self.format = "parquet"
        self._name, self._url = name, url
        if not all(name.split(".")) or not name.isprintable():
            raise UsageError(f"--to-table {name!r} must be a table's name, or SCHEMA.NAME")
        with open_target(url) as target:
            self._check(target, target.columns_of(name))

    def __str__(self) -> str:
        return f"the table {self._name}"

    def _deliver(self, write: Write) -> None:
        with tempfile.TemporaryFile() as stream:
            write(stream)
            stream.seek(0)
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            with closing(file), open_target(self._url) as target:
                self._load(target, file)

    def _check(self, target: Target, present: dict[str, str]) -> None:
        if present and "custom_id" not in present:
            raise UsageError(f"{self} in {target.location} has no column custom_id; name another table")

    def _load(self, target: Target, file: pq.ParquetFile) -> None:
        """In one transaction, so the table has all of the results or none."""
        job_id = file.schema_arrow.metadata[b"ovbatch.job"].decode()
        in_chunks = _is_in_chunks(file.schema_arrow)
        schema = _as_rows(file.schema_arrow.empty_table(), job_id).schema
        present = target.columns_of(self._name)
        self._check(target, present)
        # The table's own types come first: these rows may have only nulls in a column, which shows no type.
        types = {quoted(field.name): present.get(field.name) or target.type_of(field) for field in schema}
        definition = ", ".join(f"{name} {kind}" for name, kind in types.items())
        table, names = target.table(self._name), ", ".join(types)
        key = ["custom_id", "chunk"] if in_chunks else ["custom_id"]

        target.execute(f"CREATE TEMPORARY TABLE {_STAGING} ({definition})")
        staged = target.copy(_STAGING, list(types.values()), _batches(file, job_id))
        if not present:
            target.execute(f"CREATE TABLE {table} ({definition}, PRIMARY KEY ({', '.join(key)}))")
        for name in [name for name in schema.names if present and name not in present]:
            target.execute(f"ALTER TABLE {table} ADD COLUMN {quoted(name)} {types[quoted(name)]}")
        # Of the rows that share an id, the first that succeeded stands for them.
        rank = 'RANK() OVER (PARTITION BY custom_id ORDER BY error_code IS NOT NULL, "row")'
        chosen = f'SELECT "row" FROM (SELECT "row", {rank} AS place FROM {_STAGING}) AS ranked WHERE place = 1'
        updates = ", ".join(f"{name} = excluded.{name}" for name in types)
        if in_chunks:
            # An edited text can have fewer chunks than it had.
            target.execute(f"DELETE FROM {table} WHERE custom_id IN (SELECT custom_id FROM {_STAGING})")
        loaded = target.execute(
            f'INSERT INTO {table} ({names}) SELECT {names} FROM {_STAGING} WHERE "row" IN ({chosen}) '
            f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {updates}"
        )
        if loaded < staged:
            log.warning("%s rows are left out, as another row has the same custom_id.", f"{staged - loaded:,}")
        log.info("Loaded %s rows into %s in %s.", f"{loaded:,}", self, target.location)


def _batches(file: pq.ParquetFile, job_id: str) -> Iterator[pa.Table]:
    for group in range(file.num_row_groups):
        for batch in file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
            yield _as_rows(pa.table(batch), job_id)


def _is_in_chunks(schema: pa.Schema) -> bool:
    return bool(schema.names[2] == "chunks")


def _as_rows(results: pa.Table, job_id: str) -> pa.Table:
    """A row with no id gets one from its job, so that loading twice adds nothing."""
    own_ids = pc.binary_join_element_wise(job_id, results["row"].cast(pa.string()), "/")
    results = results.set_column(1, "custom_id", pc.coalesce(results["custom_id"], own_ids))
    return _chunk_by_chunk(results) if _is_in_chunks(results.schema) else results


def _chunk_by_chunk(results: pa.Table) -> pa.Table:
    """An index of vectors needs one row for each. A text that failed keeps one row, with no vector."""
    chunks = results["chunks"].combine_chunks()
    owners, numbers, places, taken = list[int](), list[int](), list[int | None](), 0
    for owner, count in enumerate(pc.list_value_length(chunks).to_pylist()):
        owners += [owner] * (count or 1)
        numbers += range(count or 1)
        places += range(taken, taken + count) if count else [None]
        taken += count or 0
    start, end, embedding = chunks.flatten().take(pa.array(places, pa.int64())).flatten()
    added = {"chunk": pa.array(numbers, pa.int64()), "chunk_start": start, "chunk_end": end, "embedding": embedding}
    rows = results.drop_columns("chunks").take(pa.array(owners, pa.int64()))
    for place, (name, column) in enumerate(added.items(), 2):
        rows = rows.add_column(place, name, column)
    return rows
