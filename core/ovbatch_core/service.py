"""What can be done with jobs, for the command line and the REST API alike."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ovbatch_core.backend import Backend
from ovbatch_core.errors import OvbatchError
from ovbatch_core.intake import take_in
from ovbatch_core.job_files import job_folder
from ovbatch_core.jobs import Job
from ovbatch_core.readers import Record
from ovbatch_core.rows.openai_batch import Batch
from ovbatch_core.store.jobs import NewJob
from ovbatch_core.waiting import waiting_reason


class JobService:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def submit(self, new: NewJob, records: Iterable[Record], *, strict: bool = False) -> Job:
        """An input that is refused, or whose reading is interrupted, leaves no job behind."""
        job = self.backend.jobs.create(new)
        try:
            return take_in(self.backend, job, records, strict=strict)
        except BaseException:
            with suppress(OvbatchError):
                self.delete(job.id)
            raise

    def status(self, job_id: str) -> Batch:
        return self.describe([self.backend.jobs.get(job_id)])[0]

    def describe(self, jobs: Sequence[Job]) -> list[Batch]:
        sightings = self.backend.workers.sightings() if any(not job.status.is_final for job in jobs) else []
        return [Batch.of(job, waiting_reason(job, sightings)) for job in jobs]

    def cancel(self, job_id: str) -> Batch:
        self.backend.jobs.cancel(job_id)
        return self.status(job_id)

    def retry(self, job_id: str, defaults: Mapping[str, Any] | None = None) -> Batch:
        self.backend.jobs.retry(job_id, defaults)
        return self.status(job_id)

    def delete(self, job_id: str) -> None:
        """The record goes first. A file that a worker still writes for it is then one for `gc`."""
        self.backend.jobs.delete(job_id)
        self.backend.storage.remove_folder(job_folder(job_id))
