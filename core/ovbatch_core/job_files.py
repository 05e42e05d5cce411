"""The Parquet files of a job: one for each window of its input, and one for each commit of results."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.jobs import Lease
from ovbatch_core.json_text import DECODER
from ovbatch_core.results import Result
from ovbatch_core.rows import Earlier, Row
from ovbatch_core.storage import Storage

JOBS_FOLDER = "jobs"
_FORMAT = {"ovbatch.format": "1"}

_INPUT = {
    "row": pa.int64(),
    "line": pa.int64(),
    "fields": pa.binary(),
    "error_code": pa.string(),
    "error_message": pa.string(),
}
_TOKEN = pa.struct({"id": pa.int32(), "utf8": pa.binary(), "logprob": pa.float64()})
_POSITION = pa.struct({"token": _TOKEN, "offset": pa.int64(), "alternatives": pa.list_(_TOKEN)})
_GENERATION = pa.struct(
    {
        "text": pa.string(),
        "finish_reason": pa.string(),
        "positions": pa.list_(_POSITION),
        "reasoning": pa.string(),
    }
)
_LIKELIHOOD = pa.struct({"logprob": pa.float64(), "is_greedy": pa.bool_(), "tokens": pa.int64()})
_RESULTS = pa.schema(
    {
        "row": pa.int64(),
        "generations": pa.list_(_GENERATION),
        "likelihoods": pa.list_(_LIKELIHOOD),
        "vectors": pa.list_(pa.binary()),
        "spans": pa.list_(pa.list_(pa.int64())),
        "truncated": pa.bool_(),
        "reused": pa.bool_(),
        "prompt_tokens": pa.int64(),
        "completion_tokens": pa.int64(),
        "error_code": pa.string(),
        "error_message": pa.string(),
    }
)
_EARLIER = pa.struct({"fingerprint": pa.string(), "result": pa.struct(_RESULTS)})
_RESULT_LIST = TypeAdapter(list[Result])
_EARLIER_LIST = TypeAdapter(list[Earlier | None])
_FIRST_ROW = b"ovbatch.first_row"


class StoredRow(NamedTuple):
    """A row as intake keeps it. The user's own JSON is the stored form, so it outlives our classes."""

    number: int
    line: int
    fields_json: bytes
    error: RowError | None = None  # intake refused it, so it is in no shard
    earlier: Earlier | None = None

    def load(self) -> Row:
        return Row(self.number, self.line, DECODER.decode(self.fields_json.decode()), self.earlier)


def job_folder(job_id: str) -> str:
    return f"{JOBS_FOLDER}/{job_id}"


def result_name(shard: int, token: int) -> str:
    """The token is in the name, so a worker that has lost its lease cannot overwrite its successor's file."""
    return f"result-{shard}-{token}.parquet"


class JobFiles:
    def __init__(self, storage: Storage, job_id: str) -> None:
        self._storage = storage
        self._folder = job_folder(job_id)

    def write_window(self, window: int, groups: Sequence[Sequence[StoredRow]]) -> None:
        """Each group becomes a row group, which a worker can fetch without the others."""
        buffer = pa.BufferOutputStream()
        table, start = _window_table([row for group in groups for row in group]), 0
        with pq.ParquetWriter(
            buffer, table.schema, compression="zstd", use_dictionary=False, write_statistics=False
        ) as writer:
            for group in groups:
                writer.write_table(table.slice(start, len(group)))
                start += len(group)
        self._storage.write(self._window_path(window), buffer.getvalue())

    def write_typed_columns(self, window: int, first_row: int, columns: pa.Table) -> None:
        """Keeps a window's columns as a typed input had them, since JSON knows no dates, decimals or bytes."""
        buffer = pa.BufferOutputStream()
        pq.write_table(columns.replace_schema_metadata({_FIRST_ROW: str(first_row)}), buffer, compression="zstd")
        self._storage.write(f"{self._folder}/{_columns_name(window)}", buffer.getvalue())

    def has_input(self) -> bool:
        return self._storage.holds(self._window_path(0))

    def has_typed_columns(self) -> bool:
        return self._storage.holds(f"{self._folder}/{_columns_name(0)}")

    def read_typed_columns(self, window: int, rows: Sequence[int]) -> pa.Table:
        with self._storage.open(f"{self._folder}/{_columns_name(window)}") as file:
            columns = pq.ParquetFile(file).read(use_threads=False)
        first_row = int(columns.schema.metadata[_FIRST_ROW])
        return columns.take(pa.array([row - first_row for row in rows], pa.int64()))

    def read_window(self, window: int) -> list[StoredRow]:
        """In input order, and without what was copied from an earlier job."""
        with self._storage.open(self._window_path(window)) as file:
            return _stored_rows(pq.ParquetFile(file).read(list(_INPUT), use_threads=False).sort_by("row"))

    def read_shard(self, lease: Lease) -> list[Row]:
        """In the order that keeps common prefixes together."""
        with self._storage.open(self._window_path(lease.window)) as file:
            rows = _stored_rows(pq.ParquetFile(file).read_row_group(lease.row_group, use_threads=False))
        wanted = None if lease.rows is None else set(lease.rows)
        return [row.load() for row in rows if wanted is None or row.number in wanted]

    def write_results(self, lease: Lease, results: list[Result], provenance: Mapping[str, str]) -> str:
        """Returns the file's name, for the database to record."""
        schema = _RESULTS.with_metadata({**_FORMAT, **provenance})
        buffer = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_pylist(_RESULT_LIST.dump_python(results), schema), buffer)
        name = result_name(lease.shard, lease.token)
        self._storage.write(f"{self._folder}/{name}", buffer.getvalue())
        return name

    def read_results(self, name: str) -> tuple[list[Result], dict[str, str]]:
        """The results in a file, and the provenance that was written with them."""
        with self._storage.open(f"{self._folder}/{name}") as file:
            table = pq.ParquetFile(file).read(use_threads=False)
        provenance = {key.decode(): value.decode() for key, value in table.schema.metadata.items()}
        return _RESULT_LIST.validate_python(table.to_pylist()), provenance

    def _window_path(self, window: int) -> str:
        return f"{self._folder}/input-{window}.parquet"


def _columns_name(window: int) -> str:
    return f"columns-{window}.parquet"


def _window_table(rows: list[StoredRow]) -> pa.Table:
    numbers, lines, fields, errors, copies = zip(*rows, strict=True)
    codes, messages = [error and error.code.value for error in errors], [error and error.message for error in errors]
    table = pa.table([numbers, lines, fields, codes, messages], schema=pa.schema(_INPUT, metadata=_FORMAT))
    if any(copies):
        return table.append_column("earlier", pa.array(_EARLIER_LIST.dump_python(list(copies)), _EARLIER))
    return table


def _stored_rows(table: pa.Table) -> list[StoredRow]:
    columns = table.to_pydict()
    copies = _EARLIER_LIST.validate_python(columns.pop("earlier", [None] * len(table)))
    return [
        StoredRow(number, line, fields, RowError(ErrorCode(code), message) if code else None, earlier)
        for number, line, fields, code, message, earlier in zip(*columns.values(), copies, strict=True)
    ]
