"""The operations on jobs. The command line and the REST API reach jobs only through them."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from ovbatch_core.backend import Backend
from ovbatch_core.domain.jobs import Job, NewJob, Status
from ovbatch_core.domain.rows import Record
from ovbatch_core.domain.workers import WorkerStatus
from ovbatch_core.errors import DamagedError, ErrorCode, OvbatchError, UnavailableError
from ovbatch_core.jobs.damage import Inspection
from ovbatch_core.jobs.export import Export
from ovbatch_core.jobs.ingest import ingest
from ovbatch_core.jobs.preview.examples import Example, example
from ovbatch_core.jobs.preview.follow import NewResults
from ovbatch_core.jobs.status import activity, waiting_reason
from ovbatch_core.protocol.follow import Cursor
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.protocol.sampling import check_defaults
from ovbatch_core.storage.job_files import JobFiles, job_folder

log = logging.getLogger(__name__)

_EXAMPLES = 3


class JobService:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def submit(
        self, new: NewJob, records: Iterable[Record], *, strict: bool = False, warn: Callable[[str], None] = log.warning
    ) -> Job:
        """An input that is refused, or whose reading is interrupted, leaves no job behind."""
        job = self.backend.jobs.create(new)
        try:
            job = ingest(self.backend, job, records, fatal=tuple(ErrorCode) if strict else (), warn=warn)
        except BaseException:
            with suppress(OvbatchError):
                self.delete(job.id)
            raise
        self.wake_workers(job)
        return job

    def get(self, job_id: str) -> Job:
        return self.backend.jobs.get(job_id)

    def newest(self, limit: int | None = None, *, after: str | None = None) -> list[Job]:
        """`after` is the last job of the previous page."""
        return self.backend.jobs.newest(limit, after=after)

    def resumable(self, key: str) -> list[Job]:
        """The jobs of one command that still run, or whose results have not been delivered. Newest first."""
        return self.backend.jobs.resumable(key)

    def mark_delivered(self, job_id: str) -> None:
        """From now on the same command makes a new job."""
        self.backend.jobs.mark_delivered(job_id)

    def export(self, job_id: str, *, changed_only: bool = False) -> Export:
        return Export(self.backend, self.get(job_id), changed_only=changed_only)

    def new_results(self, job_id: str, cursor: Cursor) -> NewResults:
        return NewResults(self.backend, job_id, cursor)

    def examples(self, job_id: str) -> list[Example]:
        """From the first shards, so they cost the same in a job of any size."""
        results = self.new_results(job_id, Cursor())
        return [example(results.job, row, result) for row, result in islice(results, _EXAMPLES)]

    def workers(self) -> list[WorkerStatus]:
        return self.backend.workers.statuses()

    def rows_per_second(self, seconds: float, periods: int) -> list[float]:
        return self.backend.throughput.rows_per_second(seconds, periods)

    def check_backend(self) -> None:
        """Raises unless the database and the storage answer."""
        self.workers()
        self.backend.storage.names_in("readiness")

    def status(self, job_id: str) -> Batch:
        job = self.get(job_id)
        if job.status in (Status.VALIDATING, Status.CANCELLING):
            self.clean_up()  # if its submitter or its worker has died, there may be no other process to notice
            job = self.get(job_id)
        return self.describe([job])[0]

    def describe(self, jobs: Sequence[Job]) -> list[Batch]:
        workers = self.workers() if any(not job.status.is_final for job in jobs) else []
        params = self.backend.batch_requests.of([job.id for job in jobs])
        batches = []
        for job in jobs:
            reason = waiting_reason(job, workers)
            batch = Batch.of(job, reason, params=params.get(job.id))
            if reason is None:
                seconds_left = self.backend.throughput.seconds_left(job)
                batch = batch.model_copy(update={"activity": activity(job, workers), "seconds_left": seconds_left})
            batches.append(batch)
        return batches

    def cancel(self, job_id: str) -> Batch:
        self.backend.jobs.cancel(job_id)
        return self.status(job_id)

    def retry(self, job_id: str, overrides: Mapping[str, Any] | None = None) -> Batch:
        check_defaults(overrides or {})
        self.clean_up()  # it ends a cancel that waits for a dead worker
        job = self.get(job_id)
        loss = Inspection(self.backend, job).loss() if job.status.is_final else None
        self.wake_workers(self.backend.jobs.retry(job_id, overrides, loss))
        return self.status(job_id)

    def resume(self, job: Job) -> bool:
        """Prepares a job whose command is run again, and reopens its lost results. False if its input is lost."""
        storage = self.backend.storage
        if not storage.holds_folder(job_folder(job.id)):
            log.warning("%s has no files in %s, so the rows run anew.", job.id, storage.location)
            return False
        if job.status is not Status.COMPLETED:
            return True  # its workers and its export will find any damage
        try:
            JobFiles(storage, job.id).typed_schema(job.windows)
            loss = Inspection(self.backend, job).loss()
        except DamagedError:
            log.warning("The stored input of %s is damaged, so the rows run anew.", job.id)
            return False
        if loss:
            log.warning("Some results of %s are damaged, and are computed again.", job.id)
            self.wake_workers(self.backend.jobs.retry(job.id, loss=loss))
        return True

    def delete(self, job_id: str) -> None:
        """The record goes first. A file that a worker still writes for the job is left for `gc`."""
        self.backend.jobs.delete(job_id)
        self.backend.storage.remove_folder(job_folder(job_id))

    def clean_up(self) -> None:
        """Frees what dead processes held. Every worker and server calls it periodically."""
        self.backend.shards.release_expired()
        self.backend.direct_requests.release_stale()
        self.backend.jobs.fail_abandoned_ingests()
        self.backend.workers.remove_dead()

    def wake_workers(self, job: Job) -> None:
        """Only saves the job a wait: an idle worker that sees waiting work sends itself the same message."""
        broker = self.backend.broker
        if broker and job.model and not job.status.is_final:
            try:
                serving = sum(worker.registration.model == job.model for worker in self.workers())
                broker.wake(job.model, job.precision, max(serving, 1))
            except UnavailableError as error:
                log.warning("%s; the job is stored, and starts when that is mended", error)
