"""The Parquet files of a job: one for each window of its input, and one for each commit of results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from ovbatch_core.domain.jobs import JobCounts, Lease
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Record, ReusedResult, Row, place_of
from ovbatch_core.errors import DamagedError, ErrorCode, RowError
from ovbatch_core.json_codec import DECODER
from ovbatch_core.storage.arrow_types import arrow_type
from ovbatch_core.storage.blobs import Storage
from ovbatch_core.storage.parquet import has_checksums, open_parquet, write_parquet

JOBS_FOLDER = "jobs"
_FORMAT = {"ovbatch.format": "2"}
# Empty files that tell a lost file from one that never was. A bucket would lose the job's folder with its last file.
_INPUT_MARKER, _COLUMNS_MARKER = "has-input", "has-columns"

_INPUT = {
    "row": pa.int64(),
    "line": pa.int64(),
    "fields": pa.binary(),
    "error_code": pa.string(),
    "error_message": pa.string(),
}
_RESULTS = pa.schema(arrow_type(Result))
_EARLIER = arrow_type(ReusedResult)
_RESULT_LIST = TypeAdapter(list[Result])
_EARLIER_LIST = TypeAdapter(list[ReusedResult | None])
_COUNTS = TypeAdapter(JobCounts)
_FIRST_ROW = b"ovbatch.first_row"
_COUNTS_KEY = b"ovbatch.tally"
ARITHMETIC = "ovbatch.arithmetic"
WIDTHS = "ovbatch.widths"  # of the vectors in a result file, so that an export knows its types before it reads them


class StoredRow(NamedTuple):
    """An input row. It is stored as the user's own JSON, so a change to our request classes needs no migration."""

    number: int
    line: int
    fields_json: bytes
    error: RowError | None = None  # it failed validation, so it is in no shard
    earlier: ReusedResult | None = None
    origin: str | None = None

    @property
    def place(self) -> str:
        return place_of(self.line, self.origin)

    def load(self) -> Row:
        return Row(self.number, self.line, DECODER.decode(self.fields_json.decode()), self.earlier, self.origin)


@dataclass
class InputRows:
    """Consecutive rows to store, with the indexes of those that have an error or an earlier result."""

    first_row: int
    records: list[Record] = field(default_factory=list)
    fields_json: list[bytes] = field(default_factory=list)
    errors: dict[int, RowError] = field(default_factory=dict)
    earlier: dict[int, ReusedResult] = field(default_factory=dict)


def job_folder(job_id: str) -> str:
    return f"{JOBS_FOLDER}/{job_id}"


def result_name(shard: int, token: int) -> str:
    """The token is in the name, so a worker that has lost its lease cannot overwrite its successor's file."""
    return f"result-{shard}-{token}.parquet"


class JobFiles:
    def __init__(self, storage: Storage, job_id: str) -> None:
        self._storage = storage
        self._folder = job_folder(job_id)

    def write_window(self, window: int, rows: InputRows, groups: Sequence[Sequence[int]]) -> None:
        """Each group of indexes becomes a row group, which a worker can fetch without the others."""
        table = _window_table(rows).take(np.concatenate(groups))
        row_groups = [table[start:end] for start, end in pairwise(accumulate(map(len, groups), initial=0))]
        options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
        write_parquet(self._storage, self._path(_window_name(window)), row_groups, **options)
        if window == 0:
            self._storage.write(self._path(_INPUT_MARKER), pa.py_buffer(b""))

    def write_typed_columns(self, window: int, first_row: int, columns: pa.Table) -> None:
        """Keeps a window's columns as a typed input had them, since JSON knows no dates, decimals or bytes."""
        table = columns.replace_schema_metadata({_FIRST_ROW: str(first_row)})
        write_parquet(self._storage, self._path(_columns_name(window)), [table], compression="zstd")
        if window == 0:
            self._storage.write(self._path(_COLUMNS_MARKER), pa.py_buffer(b""))

    def has_input(self) -> bool:
        return any(self._storage.holds(self._path(name)) for name in (_window_name(0), _INPUT_MARKER))

    def typed_schema(self, windows: int) -> pa.Schema:
        """The columns whose types the input stated. It checks the file of every window."""
        names = (_COLUMNS_MARKER, _columns_name(0), _columns_name(windows - 1))  # format 1 has no marker
        if not windows or not any(self._storage.holds(self._path(name)) for name in names):
            return pa.schema([])
        for window in range(1, windows):
            self.read_typed_columns(window, [])
        return self.read_typed_columns(0, []).schema

    def read_typed_columns(self, window: int, rows: Sequence[int]) -> pa.Table:
        with self._open_input(_columns_name(window), other_remedy="export the results as JSONL, ") as file:
            columns = file.read(use_threads=False)
            first_row = int(file.metadata.metadata[_FIRST_ROW])
            return columns.take(np.array(rows, np.int64) - first_row)

    def row_groups(self, window: int) -> list[list[int]]:
        """The row numbers in each. It checks the whole file."""
        with self._open_input(_window_name(window)) as file:
            rows = iter(_numbers(file.read(["row"], use_threads=False)))
            groups = [list(islice(rows, file.metadata.row_group(i).num_rows)) for i in range(file.num_row_groups)]
            numbers = sorted(chain(*groups))
            if len(numbers) != file.metadata.num_rows or (np.diff(numbers) != 1).any():
                raise ValueError("rows are missing from it")
            if not has_checksums(file):
                for row in _stored_rows(file.read(use_threads=False)):
                    row.load()
            return groups

    def read_window(self, window: int) -> list[StoredRow]:
        """In input order, and without what was copied from an earlier job."""
        with self._open_input(_window_name(window)) as file:
            return _stored_rows(file.read([*_INPUT, "origin"], use_threads=False).sort_by("row"))

    def read_window_fields(self, window: int) -> pa.Table:
        """Each row's number and JSON, in input order."""
        with self._open_input(_window_name(window)) as file:
            return file.read(["row", "fields"], use_threads=False).sort_by("row")

    def read_refusals(self, window: int) -> pa.Table:
        """The results of the rows that failed validation."""
        with self._open_input(_window_name(window)) as file:
            last = file.read_row_group(file.num_row_groups - 1, [*_INPUT, "origin"], use_threads=False)
            rows = _stored_rows(last.filter(last["error_code"].is_valid()))
        return _results_table([Result.failure(row.number, row.place, row.error) for row in rows if row.error])

    def read_row_group(self, window: int, row_group: int, rows: Sequence[int] | None = None) -> list[Row]:
        """In the order that keeps common prefixes together."""
        with self._open_input(_window_name(window), row_group) as file:
            stored = _stored_rows(file.read_row_group(row_group, use_threads=False))
            wanted = {row.number for row in stored} if rows is None else set(rows)
            found = [row.load() for row in stored if row.number in wanted]
            if not 0 < len(found) == len(wanted):
                raise ValueError("rows are missing from it")
            return found

    def read_shard(self, lease: Lease) -> list[Row]:
        return self.read_row_group(lease.window, lease.row_group, lease.rows)

    def write_results(
        self, lease: Lease, results: list[Result], counts: JobCounts, provenance: Mapping[str, str]
    ) -> str:
        """Returns the file's name, for the database to record."""
        widths = " ".join({str(len(vector) // 4) for result in results for vector in result.vectors})
        metadata = {**_FORMAT, **provenance, _COUNTS_KEY.decode(): _COUNTS.dump_json(counts), WIDTHS: widths}
        name = result_name(lease.shard, lease.token)
        table = _results_table(results).replace_schema_metadata(metadata)
        write_parquet(self._storage, self._path(name), [table], use_dictionary=False, write_statistics=False)
        return name

    def check_results(self, name: str, *, count: int, at_least: set[int], at_most: set[int]) -> dict[str, str]:
        """Raises unless the file is intact, and holds the rows that were recorded for it. Returns its provenance."""
        with open_parquet(self._storage, self._path(name)) as file:
            rows = _numbers(file.read(["row"], use_threads=False))
            if not (len(rows) == len(set(rows)) == count and at_least <= set(rows) <= at_most):
                raise ValueError("it holds other rows than were recorded")
            if not has_checksums(file):
                _results(file)
            return _provenance(file)

    def read_results(self, name: str) -> tuple[list[Result], dict[str, str]]:
        """The results in a file, and the provenance that was written with them."""
        with open_parquet(self._storage, self._path(name)) as file:
            return _results(file), _provenance(file)

    def read_result_columns(self, name: str, columns: Sequence[str]) -> pa.Table:
        with open_parquet(self._storage, self._path(name)) as file:
            return file.read(columns, use_threads=False)

    def read_counts(self, name: str) -> JobCounts | None:
        """What a result file added to the job's counts. Format 1 does not keep it."""
        with open_parquet(self._storage, self._path(name)) as file:
            return _COUNTS.validate_json(file.metadata.metadata[_COUNTS_KEY]) if has_checksums(file) else None

    @contextmanager
    def _open_input(self, name: str, row_group: int | None = None, other_remedy: str = "") -> Iterator[pq.ParquetFile]:
        try:
            with open_parquet(self._storage, self._path(name), row_group) as file:
                yield file
        except DamagedError as error:
            remedy = f"{other_remedy}restore the file from a backup, or submit the rows again"
            raise DamagedError(f"{error}; it holds input, which cannot be computed: {remedy}") from error

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}"


def _window_name(window: int) -> str:
    return f"input-{window}.parquet"


def _columns_name(window: int) -> str:
    return f"columns-{window}.parquet"


def _numbers(table: pa.Table) -> list[int]:
    return list(table["row"].to_numpy().tolist())


def _results(file: pq.ParquetFile) -> list[Result]:
    return _RESULT_LIST.validate_python(file.read(use_threads=False).to_pylist())


def _results_table(results: list[Result]) -> pa.Table:
    return pa.Table.from_pylist(_RESULT_LIST.dump_python(results), _RESULTS)


def _provenance(file: pq.ParquetFile) -> dict[str, str]:
    pairs = (file.metadata.metadata or {}).items()
    return {key.decode(): value.decode() for key, value in pairs if key.startswith(b"ovbatch.")}


def _window_table(rows: InputRows) -> pa.Table:
    indexes = range(len(rows.records))
    codes = messages = pa.nulls(len(indexes), pa.string())
    if rows.errors:
        errors = list(map(rows.errors.get, indexes))
        codes, messages = [each and each.code.value for each in errors], [each and each.message for each in errors]
    numbers, lines = rows.first_row + np.arange(len(indexes)), [record.line for record in rows.records]
    table = pa.table([numbers, lines, rows.fields_json, codes, messages], schema=pa.schema(_INPUT, metadata=_FORMAT))
    if any(origins := [record.origin for record in rows.records]):
        table = table.append_column("origin", pa.array(origins, pa.string()))
    if rows.earlier:
        copies = _EARLIER_LIST.dump_python(list(map(rows.earlier.get, indexes)))
        return table.append_column("earlier", pa.array(copies, _EARLIER))
    return table


def _stored_rows(table: pa.Table) -> list[StoredRow]:
    columns = table.to_pydict()
    copies = _EARLIER_LIST.validate_python(columns.pop("earlier", [None] * len(table)))
    rows = zip(*map(columns.pop, _INPUT), copies, columns.pop("origin", [None] * len(table)), strict=True)
    return [
        StoredRow(number, line, fields, RowError(ErrorCode(code), message) if code else None, earlier, origin)
        for number, line, fields, code, message, earlier, origin in rows
    ]
