"""Turns a stream of records into a job whose shards wait for a worker."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from typing import Any

import pyarrow as pa

from ovbatch_core.backend import Backend
from ovbatch_core.db.jobs import InputSummary, NewShard
from ovbatch_core.domain.jobs import Job, JobCounts
from ovbatch_core.domain.requests import Cost
from ovbatch_core.domain.rows import Record
from ovbatch_core.errors import ErrorCode, RowError, UnavailableError, UsageError
from ovbatch_core.jobs.reuse import EarlierResults
from ovbatch_core.jobs.sharding import plan_shards
from ovbatch_core.jobs.validation import RowValidator
from ovbatch_core.json_codec import dump_json
from ovbatch_core.storage.job_files import InputRows, JobFiles

log = logging.getLogger(__name__)

# A window is a run of input rows. Ingest and export hold one in memory, and rows are grouped by prefix within it.
WINDOW_ROWS = 8192
WINDOW_BYTES = 16 * 2**20
WINDOW_RESULT_BYTES = 64 * 2**20
# Often, so that the same command can soon tell a submitter that has died from one that is at work.
RENEWAL_SECONDS = 0.5


def ingest(
    backend: Backend,
    job: Job,
    records: Iterable[Record],
    *,
    fatal: Collection[ErrorCode] = (),
    warn: Callable[[str], None] = log.warning,
    starts_early: bool = False,
) -> Iterator[Job]:
    """Stores the records that the job lacks. It yields the job whenever workers get more of it, and at the end."""
    validator, files = RowValidator(job.model, job.options), JobFiles(backend.storage, job.id)
    records, windows = iter(records), job.windows
    shards: list[NewShard] = []
    # A calibration draws its sample from all of the rows.
    starts_early = starts_early and not fatal and not job.options.calibrate

    def publish(*, is_last: bool) -> Job:
        shape = validator.final_shape(job.input_name, fatal)
        if validator.model is None:
            raise UsageError(f"the rows of {job.input_name} name no model; pass --model")
        counts, kinds = JobCounts(failures=validator.failures - published_failures), tuple(validator.kinds)
        contents = InputSummary(validator.model, shape, kinds, validator.total, windows, counts, not is_last)
        published = backend.jobs.publish(job.id, contents, shards, job.intake_token)
        published_failures.update(counts.failures)
        shards.clear()
        return published

    with _renewing_lease(backend, job):
        if job.windows:
            yield job
        for record in islice(records, job.total):
            validator.cost_of(record)  # for the ids that they have taken, and the report of bad rows
        published_failures = Counter(validator.failures)
        earlier = EarlierResults(backend, job, warn)
        for rows, costs, is_full in _windows(records, validator):
            sizes = _store(files, windows, rows, costs, validator, earlier)
            shards += [NewShard(windows, group, size) for group, size in enumerate(sizes)]
            windows += 1
            if starts_early and is_full and validator.is_acceptable():
                yield publish(is_last=False)
    job = publish(is_last=True)
    for warning in validator.warnings():
        warn(warning)
    yield job


def begins_with_input_of(backend: Backend, job: Job, records: Iterable[Record]) -> bool:
    """Whether the job has stored these records, as far as it has read. Raises DamagedError for a damaged window."""
    files, records = JobFiles(backend.storage, job.id), iter(records)
    for window in range(job.windows):
        for row in files.read_window(window):
            record = next(records, None)
            # Version 1.0 stored no origins.
            if record is None or row.fields_json != dump_json(record.fields) or row.origin not in (None, record.origin):
                return False
    return job.has_unread_input or next(records, None) is None


def _windows(records: Iterator[Record], validator: RowValidator) -> Iterator[tuple[InputRows, list[Cost], bool]]:
    """Each with the costs of its rows that can run, and whether it is full."""
    while True:
        rows, costs, size, result_size = InputRows(validator.total), list[Cost](), 0, 0.0
        for index, record in enumerate(islice(records, WINDOW_ROWS)):
            rows.records.append(record)
            rows.fields_json.append(stored := dump_json(record.fields))
            if isinstance(cost := validator.cost_of(record), RowError):
                rows.errors[index] = cost
            else:
                costs.append(cost)
                result_size += cost.result_bytes
            if (size := size + len(stored)) >= WINDOW_BYTES or result_size >= WINDOW_RESULT_BYTES:
                break
        if not size:
            return
        is_full = len(rows.records) == WINDOW_ROWS or size >= WINDOW_BYTES or result_size >= WINDOW_RESULT_BYTES
        yield rows, costs, is_full


def _store(
    files: JobFiles, window: int, rows: InputRows, costs: list[Cost], validator: RowValidator, earlier: EarlierResults
) -> list[int]:
    """Returns the sizes of the window's shards."""
    runnable = [index for index in range(len(rows.records)) if index not in rows.errors]
    for index in runnable if earlier else ():
        if found := earlier.find(validator.request_of(rows.records[index])):
            rows.earlier[index] = found
    shards = plan_shards(lambda place: validator.request_of(rows.records[runnable[place]]), costs)
    groups = [[runnable[place] for place in shard] for shard in shards] if rows.errors else list(shards)
    files.write_window(window, rows, [*groups, list(rows.errors)] if rows.errors else groups)
    if (typed := rows.records[0].typed) and typed[0].num_columns:
        files.write_typed_columns(window, rows.first_row, _typed_columns([record.typed for record in rows.records]))
    return list(map(len, groups))


def _typed_columns(places: list[Any]) -> pa.Table:
    """Of records that follow one another in their input."""
    batches = [batch for batch, _ in places]
    runs, start = [], 0
    for _, run in groupby(map(id, batches)):
        runs.append(batches[start].slice(places[start][1], length := len(list(run))))
        start += length
    return pa.Table.from_batches(runs)


@contextmanager
def _renewing_lease(backend: Backend, job: Job) -> Iterator[None]:
    """From a thread, since a slow download can keep ingest waiting for any length of time."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(min(RENEWAL_SECONDS, backend.settings.lease_seconds / 3)):
            with suppress(UnavailableError):
                backend.jobs.renew_ingest(job.id, job.intake_token)

    thread = threading.Thread(target=renew, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
