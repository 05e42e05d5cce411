"""The Python client: rows or a frame in, their results out, on this machine or through a server."""

import json
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, cast, overload

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, SecretStr

from ovbatch import frames
from ovbatch.comparison.jobs import compare_jobs
from ovbatch.comparison.report import Comparison
from ovbatch.connections import connect
from ovbatch.connections.base import JobProgress, WorkerOptions
from ovbatch.connections.submission import Submission
from ovbatch.estimate import JobEstimate, estimate_job
from ovbatch.options.keywords import job_arguments, row_fields, take_table
from ovbatch.terminal.notebook import cell_or_terminal_display
from ovbatch.terminal.preview import estimate_report, terminal_width
from ovbatch.terminal.reports import summary
from ovbatch_core.constants import Precision
from ovbatch_core.errors import OvbatchError, RowError, UsageError
from ovbatch_core.json_codec import dump_json
from ovbatch_core.protocol.arguments import parse_arguments
from ovbatch_core.protocol.fields import validated
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.scratch import scratch_folder
from ovbatch_core.settings import read_settings
from ovbatch_core.writers.destination import Output
from ovbatch_worker.engines.device import Device

if TYPE_CHECKING:
    from ovbatch.sync.run import SyncCounts

Rows: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | frames.Input
AnyFrame = TypeVar("AnyFrame")


class _WorkerKeywords(BaseModel):
    device: str
    threads: int | None = Field(None, ge=1)
    cache_gb: float | None = Field(None, gt=0)
    base: str | None = None
    trust_remote_code: bool = False


class Client:
    """It reads the same OVBATCH_ variables as the command. With no URL and no broker, it does the work itself.

    with ovbatch.Client() as client:
        frame = client.map(frame, model="sentence-transformers/all-MiniLM-L6-v2", text_column="body")
    """

    def __init__(self, url: str | None = None, *, api_key: str | None = None, device: str = "CPU") -> None:
        given = {"url": url, "api_key": api_key and SecretStr(api_key)}
        self._settings = read_settings().model_copy(update={name: value for name, value in given.items() if value})
        self._device = device
        self._workers: dict[str, WorkerOptions] = {}  # what `submit` asked for, by job
        self._worker = self._take_worker_options({})
        self._resources = ExitStack()
        self._jobs = self._resources.enter_context(connect(self._settings, self._worker))

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Also ends the worker that `wait` keeps loaded from job to job."""
        self._resources.close()

    @overload
    def map(self, frame: Any, *, estimate: Literal[True], **options: Any) -> JobEstimate: ...

    @overload
    def map(self, frame: AnyFrame, *, estimate: Literal[False] = False, **options: Any) -> AnyFrame: ...

    def map(self, frame: Any, *, estimate: bool = False, progress: bool = True, **options: Any) -> Any:
        """A copy of a pandas or Polars frame, an Arrow table or a Hugging Face dataset, with the result columns added.

        `options` are those of `submit`. After an interrupt, the same call goes on where it stopped.
        """
        worker = self._take_worker_options(options)
        submission = _submission(**options)
        source = frames.frame_of(frame, submission.reading.limit)
        if not len(source.data) and not estimate:
            return _join(source, frames.no_results(source.names, submission))
        read = frames.columns_to_read(source.names, submission)
        self._use_worker(worker)
        with scratch_folder() as folder:
            submission = replace(submission, path=_as_file(source.select(read), folder))
            if estimate:
                return self._estimate(submission)
            batch = self._jobs.submit_or_resume(submission)
            batch = self._finish_with_progress(batch) if progress else self._jobs.finish(batch.id, lambda _: None)
        if batch.status != "completed":
            cause = f" ({batch.errors.data[0].message})" if batch.errors else ""
            raise OvbatchError(
                f"{batch.id} is {batch.status.value}{cause}; results(partial=True) has its finished rows"
            )
        results = frames.result_columns(self.results(batch), read)
        if failed := batch.request_counts.failed:
            first = results["error_message"].drop_null()[0]
            counted = f"{failed:,} of {len(results):,} rows of {batch.id} failed"
            warnings.warn(f"{counted}, and have an error_code; the first is {first}", stacklevel=2)
        joined = _join(source, results)
        self._jobs.mark_delivered(batch.id)
        return joined

    @overload
    def submit(self, rows: Rows, *, estimate: Literal[True], **options: Any) -> JobEstimate: ...

    @overload
    def submit(self, rows: Rows, *, estimate: Literal[False] = False, **options: Any) -> Batch: ...

    def submit(self, rows: Rows, *, estimate: bool = False, **options: Any) -> Batch | JobEstimate:
        """`rows` is an INPUT, several, an Arrow table or dicts. `options` are the flags of `ovbatch submit`."""
        worker, table = self._take_worker_options(options), take_table(options)
        submission = replace(_submission(**options), destination=None if estimate else table)
        with scratch_folder() as folder:
            submission = replace(submission, path=_as_file(rows, folder))
            if estimate:
                self._use_worker(worker)
                return self._estimate(submission)
            batch = self._jobs.submit(submission)
        self._workers[batch.id] = worker
        return batch

    def sync(
        self,
        rows: Rows,
        *,
        delete_missing: bool = False,
        allow_mass_delete: bool = False,
        dry_run: bool = False,
        **options: Any,
    ) -> "SyncCounts":
        """Makes the table `to_table` mirror the rows. `options` are the flags of `ovbatch sync`."""
        from ovbatch.sync.run import SyncOptions, sync_table

        worker = self._take_worker_options(options)
        if (table := take_table(options)) is None:
            raise UsageError("sync needs to_table")
        asked = SyncOptions(
            table=table, delete_missing=delete_missing, allow_mass_delete=allow_mass_delete, dry_run=dry_run
        )
        submission = _submission(**options)
        self._use_worker(worker)
        with scratch_folder() as folder:
            submission = replace(submission, path=_as_file(rows, folder))
            return sync_table(self._jobs, submission, asked, worker, self._settings)

    def status(self, job: Batch | str) -> Batch:
        return self._jobs.status(_id_of(job))

    def wait(self, job: Batch | str, *, timeout: float | None = None) -> Batch:
        """Until the job ends, in whichever way. After a TimeoutError the job is kept, and can be waited for again."""
        batch, start = self.status(job), time.monotonic()

        def check_timeout(progress: JobProgress) -> None:
            if timeout is not None and time.monotonic() - start > timeout and not progress.batch.status.is_final:
                reason = progress.batch.waiting_reason
                raise TimeoutError(f"{batch.id} has not ended after {timeout} s" + (f": {reason}" if reason else ""))

        self._use_worker(self._workers.get(batch.id) or self._take_worker_options({}))
        return self._jobs.finish(batch.id, check_timeout)

    def results(self, job: Batch | str, *, partial: bool = False) -> pa.Table:
        """One row for each input row, in order. A row that failed has its `error_code` and `error_message` set."""
        batch = self.status(job)
        if batch.status != "completed" and not partial:
            done = f"{batch.finished_rows:,} of {batch.request_counts.total:,} rows done"
            raise OvbatchError(f"{batch.id} is {batch.status.value}, with {done}; pass partial=True for those rows")
        with scratch_folder() as folder:
            self._jobs.write_results(batch.id, Output(path := folder / "results.parquet"))
            return pq.read_table(path)

    def follow(self, job: Batch | str) -> Iterator[dict[str, Any]]:
        """Each result once, as it is recorded, until the job ends. A worker or a server must run the job."""
        for lines in self._jobs.follow(_id_of(job)):
            yield from map(json.loads, lines.encode().splitlines())  # str would also split at U+2028

    def compare(self, first: Batch | str, second: Batch | str, *, output: Path | str | None = None) -> Comparison:
        """What `ovbatch compare --json` prints. The file `output` gets the rows that changed or failed."""
        return compare_jobs(self._jobs, _id_of(first), _id_of(second), None if output is None else Output(output))

    def cancel(self, job: Batch | str) -> Batch:
        return self._jobs.cancel(_id_of(job))

    def retry(self, job: Batch | str, **overrides: Any) -> Batch:
        """Runs the failed, unfinished and lost rows again, with `overrides` above the rows' own options."""
        return self._jobs.retry(_id_of(job), row_fields(overrides))

    def delete(self, job: Batch | str) -> None:
        self._jobs.delete(_id_of(job))

    def _take_worker_options(self, options: dict[str, Any]) -> WorkerOptions:
        """Removes them from `options`."""
        given = {name: options.pop(name) for name in _WorkerKeywords.model_fields if name in options}
        try:
            asked = validated(_WorkerKeywords, {"device": self._device} | given)
        except RowError as error:
            raise UsageError(f"the option {error.message}") from None
        device = Device(asked.device.upper(), asked.threads, asked.cache_gb)
        return WorkerOptions(device, asked.base, asked.trust_remote_code)

    def _use_worker(self, worker: WorkerOptions) -> None:
        if worker != self._worker:
            self._resources.close()
            self._jobs, self._worker = self._resources.enter_context(connect(self._settings, worker)), worker

    def _estimate(self, submission: Submission) -> JobEstimate:
        with cell_or_terminal_display() as display:
            estimate = estimate_job(self._jobs, submission, on_progress=display.update)
        print(estimate_report(estimate, terminal_width(sys.stderr)), file=sys.stderr)
        return estimate

    def _finish_with_progress(self, batch: Batch) -> Batch:
        with cell_or_terminal_display() as display:
            batch = self._jobs.finish(batch.id, display.update)
        print(summary(batch, speed=display.speed), file=sys.stderr)
        return batch


def _submission(
    *,
    model: str | None = None,
    precision: Precision = "exact",
    priority: int = 0,
    strict: bool = False,
    **keywords: Any,
) -> Submission:
    """Of no file yet, so that a mistake shows before the rows are written."""
    options, reading = parse_arguments(job_arguments(keywords))
    return Submission(
        "", model=model, precision=precision, options=options, reading=reading, priority=priority, strict=strict
    )


def _join(frame: frames.Frame, results: pa.Table) -> Any:
    """A result gets `result_` before its name where the frame has a column of that name."""
    names = results.column_names
    for index in range(len(names)):
        while frame.has_column(names[index]) or names.count(names[index]) > 1:
            names[index] = f"result_{names[index]}"
    if renamed := [f"{old} is in {new}" for old, new in zip(results.column_names, names, strict=True) if old != new]:
        warnings.warn(f"The frame keeps its own columns, so the new {', '.join(renamed)}", stacklevel=3)
    return frame.with_columns(results.rename_columns(names))


def _id_of(job: Batch | str) -> str:
    return job if isinstance(job, str) else job.id


def _as_file(rows: Rows, folder: Path) -> Path | str | tuple[str, ...]:
    if isinstance(rows, list | tuple) and rows and all(isinstance(each, str | os.PathLike) for each in rows):
        return tuple(map(os.fspath, rows))
    if isinstance(rows, str | os.PathLike):
        return os.fspath(rows)
    if isinstance(rows, pa.Table):
        pq.write_table(rows, path := folder / "rows.parquet")
        return path
    with (path := folder / "rows.jsonl").open("wb") as file:
        for number, row in enumerate(rows):
            try:
                file.write(dump_json(dict(cast(Any, row))) + b"\n")
            except (TypeError, ValueError, AttributeError) as error:
                raise UsageError(f"row {number} is not a dict of JSON values: {error}") from None
    return path
