"""Turns a stream of records into a job whose shards wait for a worker."""

import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import groupby

import pyarrow as pa

from ovbatch_core.backend import Backend
from ovbatch_core.db.jobs import InputSummary, NewShard
from ovbatch_core.domain.jobs import Job, JobCounts, JobOptions
from ovbatch_core.domain.requests import Cost, Request
from ovbatch_core.domain.rows import Record, ReusedResult
from ovbatch_core.errors import ErrorCode, RowError, UnavailableError, UsageError
from ovbatch_core.jobs.reuse import EarlierResults
from ovbatch_core.jobs.sharding import plan_shards
from ovbatch_core.jobs.validation import RowValidator
from ovbatch_core.json_codec import dump_json
from ovbatch_core.json_schemas import check_answer
from ovbatch_core.storage.job_files import JobFiles, StoredRow

log = logging.getLogger(__name__)

# A window is a run of input rows. Ingest and export hold one in memory, and rows are grouped by prefix within it.
WINDOW_ROWS = 8192
WINDOW_BYTES = 16 * 2**20
WINDOW_RESULT_BYTES = 64 * 2**20


@dataclass
class _Window:
    first_row: int
    runnable: list[StoredRow] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    costs: list[Cost] = field(default_factory=list)
    refused: list[StoredRow] = field(default_factory=list)
    typed: list[tuple[pa.RecordBatch, int]] = field(default_factory=list)
    size: int = 0
    result_size: float = 0

    @property
    def is_full(self) -> bool:
        rows = len(self.runnable) + len(self.refused)
        return rows >= WINDOW_ROWS or self.size >= WINDOW_BYTES or self.result_size >= WINDOW_RESULT_BYTES

    def typed_columns(self) -> pa.Table:
        runs = (list(run) for _, run in groupby(self.typed, key=lambda place: id(place[0])))
        return pa.Table.from_batches([run[0][0].slice(run[0][1], len(run)) for run in runs])


def ingest(
    backend: Backend,
    job: Job,
    records: Iterable[Record],
    *,
    fatal: Collection[ErrorCode] = (),
    warn: Callable[[str], None] = log.warning,
) -> Job:
    """Stores the records of a job that is `validating`, and publishes all of its shards or none."""
    validator = RowValidator(job.model, job.options)
    files = JobFiles(backend.storage, job.id)
    shards: list[NewShard] = []
    windows = 0
    with _renewing_lease(backend, job):
        for window in _windows(records, validator, EarlierResults(backend, job, warn), job.options):
            groups = [
                [window.runnable[index] for index in shard] for shard in plan_shards(window.requests, window.costs)
            ]
            shards += [NewShard(windows, group, len(rows)) for group, rows in enumerate(groups)]
            files.write_window(windows, [*groups, window.refused] if window.refused else groups)
            if window.typed and window.typed[0][0].num_columns:
                files.write_typed_columns(windows, window.first_row, window.typed_columns())
            windows += 1
    contents = _contents(job, validator, windows, fatal)
    if validator.failures:
        warn(validator.report())
    for warning in validator.warnings():
        warn(warning)
    return backend.jobs.publish(job.id, contents, shards)


def _windows(
    records: Iterable[Record], validator: RowValidator, earlier: EarlierResults, options: JobOptions
) -> Iterator[_Window]:
    window = _Window(0)
    for number, record in enumerate(records):
        verdict = validator.validate(record)
        stored = dump_json(record.fields)
        if isinstance(verdict, RowError):
            window.refused.append(StoredRow(number, record.line, stored, verdict, None, record.origin))
        else:
            reused = _reusable(earlier, verdict)
            window.runnable.append(StoredRow(number, record.line, stored, None, reused, record.origin))
            window.requests.append(verdict)
            window.costs.append(cost := verdict.cost(options))
            window.result_size += cost.result_bytes
        if record.typed:
            window.typed.append(record.typed)
        window.size += len(stored)
        if window.is_full:
            yield window
            window = _Window(number + 1)
    if window.size:
        yield window


def _reusable(earlier: EarlierResults, request: Request) -> ReusedResult | None:
    """A stored answer may come from a release that did not check it against its schema."""
    found = earlier.find(request)
    if found and (schema := request.json_schema):
        try:
            for generation in found.result.generations:
                check_answer(schema, generation.text)
        except RowError:
            return None
    return found


def _contents(job: Job, validator: RowValidator, windows: int, fatal: Collection[ErrorCode]) -> InputSummary:
    shape = validator.final_shape(job.input_name, fatal)
    if validator.model is None:
        raise UsageError(f"the rows of {job.input_name} name no model; pass --model")
    counts = JobCounts(failures=validator.failures)
    return InputSummary(validator.model, shape, tuple(validator.kinds), validator.total, windows, counts)


@contextmanager
def _renewing_lease(backend: Backend, job: Job) -> Iterator[None]:
    """Renews the job's lease from a thread, since a slow pipe can keep ingest waiting for any length of time."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(backend.settings.lease_seconds / 3):
            with suppress(UnavailableError):
                backend.jobs.renew_ingest(job.id)

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
