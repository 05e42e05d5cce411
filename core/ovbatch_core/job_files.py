"""The Parquet files of a job: one for each window of its input, and one for each commit of results."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.jobs import Lease
from ovbatch_core.results import Result
from ovbatch_core.rows import Row
from ovbatch_core.storage import Storage

JOBS_FOLDER = "jobs"
_FORMAT = {"ovbatch.format": "1"}

_WINDOW = pa.schema(
    {
        "row": pa.int64(),
        "line": pa.int64(),
        "fields": pa.binary(),
        "error_code": pa.string(),
        "error_message": pa.string(),
    },
    metadata=_FORMAT,
)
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
_RESULT_LIST = TypeAdapter(list[Result])


@dataclass(frozen=True)
class StoredRow:
    """A row as intake keeps it. The user's own JSON is the stored form, so it outlives our classes."""

    number: int
    line: int
    fields_json: bytes
    error: RowError | None = None  # intake refused it, so it is in no shard

    def load(self) -> Row:
        return Row(self.number, self.line, json.loads(self.fields_json))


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
        with pq.ParquetWriter(buffer, _WINDOW, compression="zstd", write_statistics=False) as writer:
            for group in groups:
                columns = [
                    [row.number for row in group],
                    [row.line for row in group],
                    [row.fields_json for row in group],
                    [row.error and row.error.code.value for row in group],
                    [row.error and row.error.message for row in group],
                ]
                writer.write_table(pa.table(columns, schema=_WINDOW))
        self._storage.write(self._window_path(window), buffer.getvalue())

    def read_window(self, window: int) -> list[StoredRow]:
        """In input order."""
        with self._storage.open(self._window_path(window)) as file:
            return _stored_rows(pq.ParquetFile(file).read(use_threads=False).sort_by("row"))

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

    def read_results(self, name: str) -> list[Result]:
        with self._storage.open(f"{self._folder}/{name}") as file:
            return _RESULT_LIST.validate_python(pq.ParquetFile(file).read(use_threads=False).to_pylist())

    def _window_path(self, window: int) -> str:
        return f"{self._folder}/input-{window}.parquet"


def _stored_rows(table: pa.Table) -> list[StoredRow]:
    return [
        StoredRow(number, line, fields, RowError(ErrorCode(code), message) if code else None)
        for number, line, fields, code, message in zip(*table.to_pydict().values(), strict=True)
    ]
