"""Jobs reached through their database and storage. Where there is no broker, this process also works on them."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

from ovbatch.connection import Connection, OnProgress, Progress, announce_resumption, warn_of_workers_flags
from ovbatch.submission import Submission
from ovbatch_core.backend import Backend
from ovbatch_core.errors import ModelError, UnavailableError
from ovbatch_core.export import Export
from ovbatch_core.jobs import Job, Precision
from ovbatch_core.rows.openai_batch import Batch
from ovbatch_core.service import JobService
from ovbatch_core.writers.output import Output
from ovbatch_worker.assignment import ServedModel, assignment_for
from ovbatch_worker.engines.device import Device
from ovbatch_worker.local_worker import LocalWorker
from ovbatch_worker.models.cache import prepare

log = logging.getLogger(__name__)

# After Ctrl-C the runner has this long to end its step and record its finished rows.
_GRACE_SECONDS = 1.5
_REFRESH_SECONDS = 1.0


class DirectConnection(Connection):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._service = JobService(backend)
        self._has_cluster = backend.settings.broker_url is not None
        self._prepare = cache(prepare)
        self._sources: dict[str, Any] = {}  # how the latest submission says to prepare its model
        self._kept: dict[tuple[ServedModel, Device], LocalWorker] = {}  # one at most
        self._worker_life = ExitStack()

    def submit(self, submission: Submission) -> Batch:
        warn_of_workers_flags(submission)
        with submission.as_file() as file:
            job = self._service.submit(submission.new_job(), submission.records(file), strict=submission.strict)
        return self.status(job.id)

    def submit_or_resume(self, submission: Submission) -> Batch:
        self._sources = {"base": submission.base, "trust_remote_code": submission.trust_remote_code}
        if self._has_cluster:
            warn_of_workers_flags(submission)
        with submission.as_file() as file:
            key = submission.resume_key(file)
            for job in self._backend.jobs.resumable(key):
                if self._can_go_on(job):
                    return announce_resumption(self.status(job.id))
                log.info("%s has changed since %s began, so the rows run anew.", job.model, job.id)
            job = self._service.submit(submission.new_job(key), submission.records(file), strict=submission.strict)
        if not self._has_cluster and not job.status.is_final:
            # After intake, so that a bad file is reported before a long download.
            try:
                self._served(job.model, job.precision)
            except ModelError:
                self.delete(job.id)
                raise
        return self.status(job.id)

    def mark_delivered(self, job_id: str) -> None:
        self._backend.jobs.mark_delivered(job_id)

    def status(self, job_id: str) -> Batch:
        return self._service.status(job_id)

    def newest(self, limit: int | None) -> list[Batch]:
        return self._service.describe(self._backend.jobs.newest(limit))

    def cancel(self, job_id: str) -> Batch:
        return self._service.cancel(job_id)

    def retry(self, job_id: str, overrides: Mapping[str, Any]) -> Batch:
        return self._service.retry(job_id, overrides)

    def delete(self, job_id: str) -> None:
        self._service.delete(job_id)

    def write_results(self, job_id: str, output: Output) -> None:
        output.write(Export(self._backend, self._backend.jobs.get(job_id)))

    def can_work_on(self, batch: Batch) -> bool:
        with suppress(ModelError):
            return not self._has_cluster and self._can_go_on(self._backend.jobs.get(batch.id))
        return False

    def finish(self, job_id: str, on_progress: OnProgress, device: Device) -> Batch:
        job = self._backend.jobs.get(job_id)
        if not self._has_cluster and not job.status.is_final:
            self._work_on(job, on_progress, device)
        return self.wait(job_id, on_progress)

    def _work_on(self, job: Job, on_progress: OnProgress, device: Device) -> None:
        try:
            worker = self._worker_for(job, device)
            shared = worker.supervisor.pulse.shared
            batch, commits, read_at = Batch.of(job), shared.commits, time.monotonic()
            while not batch.status.is_final:
                on_progress(Progress(batch, shared.unrecorded_rows, shared.unrecorded_tokens))
                worker.tick()
                if shared.commits != commits or time.monotonic() - read_at > _REFRESH_SECONDS:
                    commits, read_at = shared.commits, time.monotonic()
                    with suppress(UnavailableError):
                        batch = Batch.of(self._backend.jobs.get(job.id))
        except BaseException:
            self.close()
            raise

    def _worker_for(self, job: Job, device: Device) -> LocalWorker:
        """The worker is kept from job to job, since loading a model can take longer than a job does."""
        model = self._served(job.model, job.precision)
        if (model, device) not in self._kept:
            self.close()
            enter = self._worker_life.enter_context
            assignment = enter(assignment_for(self._backend.settings, [model], device, job_id=job.id))
            self._kept[model, device] = enter(LocalWorker(self._backend, assignment, grace_seconds=_GRACE_SECONDS))
        self._kept[model, device].turn_to(job.id)
        return self._kept[model, device]

    def close(self) -> None:
        self._kept.clear()
        self._worker_life.close()

    def _can_go_on(self, job: Job) -> bool:
        """Whether the model is still the one that the job began on. No job mixes two models' answers."""
        if self._has_cluster:
            services = (seen.service for seen in self._backend.workers.sightings() if seen.is_alive)
            fingerprints = {service.fingerprint for service in services if service.model == job.model}
        else:
            fingerprints = {self._served(job.model, job.precision).prepared.fingerprint}
        return job.fingerprint is None or not fingerprints or job.fingerprint in fingerprints

    def _served(self, model: str | None, precision: Precision) -> ServedModel:
        assert model is not None, "intake publishes no job without one"
        folder = self._backend.settings.model_cache
        return ServedModel(model, self._prepare(model, folder, precision=precision, **self._sources))
