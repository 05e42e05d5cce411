"""Jobs reached through their database and storage. The embedded worker runs those that no other worker will."""

import io
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from ovbatch.connections.base import Connection, OnProgress, WorkerOptions, log_resumption
from ovbatch.connections.embedded_worker import EmbeddedWorker
from ovbatch.connections.reading import BackgroundReading
from ovbatch.connections.submission import Submission
from ovbatch_core.backend import Backend
from ovbatch_core.domain.jobs import Job, Status
from ovbatch_core.domain.read_options import Warn
from ovbatch_core.domain.workers import WorkerStatus
from ovbatch_core.errors import ModelError, OvbatchError
from ovbatch_core.jobs.preview.examples import Example
from ovbatch_core.jobs.service import JobService
from ovbatch_core.jobs.status import StatusCache, can_go_on, has_able_worker, served_fingerprints
from ovbatch_core.protocol.follow import Cursor, ResultPage
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.readers.inputs.base import Input
from ovbatch_core.writers.destination import Output
from ovbatch_core.writers.jsonl import write_jsonl

if TYPE_CHECKING:
    from ovbatch_core.writers.sql.upsert import TableOutput

log = logging.getLogger(__name__)

_STATUS_SECONDS = 2.0


class DatabaseConnection(Connection):
    def __init__(self, backend: Backend, worker_options: WorkerOptions) -> None:
        self._backend = backend
        self._service = JobService(backend)
        self._worker_options = worker_options
        self._worker = EmbeddedWorker(self._service, worker_options)
        self._readings: dict[str, BackgroundReading] = {}  # by job
        self._status_cache = StatusCache(lambda job: self.status(job.id), _STATUS_SECONDS)

    def submit(self, submission: Submission, warn: Warn = log.warning) -> Batch:
        self._worker.forget_models()  # a checkpoint may have been overwritten since the last job
        if submission.destination:
            from ovbatch.connections.table_load import for_workers

            submission = replace(submission, destination=for_workers(self._backend, submission.destination))
        with submission.open() as source:
            *_, job = self._read_in(submission, source, submission.reading_key(source), warn)
        return self.status(job.id)

    def submit_or_resume(self, submission: Submission) -> Batch:
        self._worker.forget_models()
        with ExitStack() as open_input:
            source = open_input.enter_context(submission.open())
            key = submission.resume_key(source)
            earlier = self._service.resumable(key)
            if not (earlier or source.file or submission.strict):
                earlier = self._service.resumable_like(submission.new_job())
            for job in earlier:
                if self._can_resume(source, job) and self._service.resume(job):
                    return log_resumption(self.status(job.id), submission)
            steps = self._read_in(submission, source, key, log.warning)
            if (job := next(steps)).has_unread_input:
                self._readings[job.id] = BackgroundReading(self._service, job, steps, open_input.pop_all())
        if self._needs_embedded_worker(job):
            # Only now, so that a bad file is reported before a long download.
            try:
                self._worker.prepare_model(job)
            except ModelError as error:
                self.delete(job.id)
                if submission.model is None:
                    raise ModelError(f"{error}. The rows name this model; pass --model to use another") from None
                raise
        return self.status(job.id)

    def mark_delivered(self, job_id: str) -> None:
        self._service.mark_delivered(job_id)

    def status(self, job_id: str) -> Batch:
        return self._service.status(job_id)

    def newest(self, limit: int | None) -> list[Batch]:
        return self._service.describe(self._service.newest(limit))

    def cancel(self, job_id: str) -> Batch:
        return self._service.cancel(job_id)

    def retry(self, job_id: str, overrides: Mapping[str, Any]) -> Batch:
        self._worker.deregister_dead_workers()  # it ends a cancel that waits for one of them
        return self._service.retry(job_id, overrides)

    def delete(self, job_id: str) -> None:
        self._service.delete(job_id)

    def write_results(self, job_id: str, output: Output) -> None:
        output.write(self._service.export(job_id, changed_only=output.changed_only))

    def new_results(self, job_id: str, cursor: Cursor) -> ResultPage:
        write_jsonl(results := self._service.new_results(job_id, cursor), lines := io.BytesIO())
        return ResultPage(lines=lines.getvalue().decode(), cursor=results.cursor)

    def examples(self, job_id: str) -> list[Example]:
        return self._service.examples(job_id)

    def delivering(self, job_id: str, output: Output) -> AbstractContextManager[Callable[[], None]]:
        if output.is_table:
            from ovbatch.connections.table_load import loading

            return loading(self._backend, job_id, cast("TableOutput", output), partial(self.mark_delivered, job_id))
        return super().delivering(job_id, output)

    def would_run_locally(self, batch: Batch) -> bool:
        job = self._service.get(batch.id)
        if batch.status is Status.FINALIZING:
            return not self._backend.broker
        return self._needs_embedded_worker(job) and self._local_error(job) is None

    def finish(self, job_id: str, on_progress: OnProgress) -> Batch:
        reading = self._readings.pop(job_id, None)
        with reading.beside_the_job() if reading else nullcontext():
            return self._finish(job_id, on_progress)

    def close(self) -> None:
        self._worker.stop()
        for reading in self._readings.values():
            reading.stop()

    def _read_in(self, submission: Submission, source: Input, key: str, warn: Warn) -> Iterator[Job]:
        new, can_resume = submission.new_job(key), partial(self._can_resume, source)
        records = source.records(warn)
        return self._service.read_in(new, records, strict=submission.strict, warn=warn, can_resume=can_resume)

    def _can_resume(self, source: Input, job: Job) -> bool:
        """For a job with the same resume key."""
        if job.fingerprint and not can_go_on(job, self._fingerprints(job)):
            changed = job.model
        elif source.file is None and not self._service.has_stored(job, source.records(lambda _: None)):
            changed = source.name
        else:
            return True
        log.info("%s has changed since %s began, so the rows run anew.", changed, job.id)
        return False

    def _finish(self, job_id: str, on_progress: OnProgress) -> Batch:
        if not self._needs_embedded_worker(self._service.get(job_id)):
            self._leave_to_other_workers(job_id)
            batch = self._wait_for_takeover(job_id, on_progress)
            if batch.status.is_final:
                return batch
            log.info("No other worker can run %s, so it goes on here.", job_id)
        job = self._service.get(job_id)
        if error := self._local_error(job):
            raise error
        self._worker.run(job, on_progress)
        self.local_device = self._worker_options.device
        return self.wait(job_id, on_progress)

    def _poll(self, job_id: str) -> Batch:
        self._worker.deregister_dead_workers()
        batch = self._status_cache.of(self._service.get(job_id))
        if batch.status is Status.FINALIZING and self._backend.table_loads.claim(job_id):
            from ovbatch_core.writers.sql.pending import PendingLoads

            PendingLoads(self._backend).advance([job_id])  # there may be no worker left to do it
        return batch

    def _wait_for_takeover(self, job_id: str, on_progress: OnProgress) -> Batch:
        """Where this process cannot run the model, a worker that is being restarted gets one lease to come back."""
        served_at, error = time.monotonic(), None

        def can_take_over() -> bool:
            nonlocal served_at, error
            if not self._needs_embedded_worker(job := self._service.get(job_id)):
                served_at = time.monotonic()
                return False
            error = error or self._local_error(job)
            if error and time.monotonic() - served_at > self._backend.settings.lease_seconds:
                raise OvbatchError(f"{job_id} is kept, but no worker can run it, nor can this process: {error}")
            return error is None

        return self.wait(job_id, on_progress, until=can_take_over)

    def _needs_embedded_worker(self, job: Job) -> bool:
        """Whether it has work left that no other worker will do."""
        if job.status is not Status.IN_PROGRESS or self._backend.broker:
            return False
        return not has_able_worker(job, self._workers())

    def _local_error(self, job: Job) -> ModelError | None:
        """Why the embedded worker cannot run the job, if it cannot."""
        try:
            if can_go_on(job, {self._worker.prepare_model(job)}):
                return None
        except ModelError as error:
            return error
        return ModelError(f"{job.model} has changed since {job.id} began; submit the rows again")

    def _workers(self) -> list[WorkerStatus]:
        self._worker.deregister_dead_workers()
        return self._service.workers()

    def _fingerprints(self, job: Job) -> set[str]:
        """Of the job's model, on the workers that would run it."""
        served = served_fingerprints(job, self._workers())
        return served if served or self._backend.broker else {self._worker.prepare_model(job)}
