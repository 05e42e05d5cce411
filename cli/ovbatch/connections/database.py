"""Jobs reached through their database and storage. Where no other worker will, this process also works on them."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

from ovbatch.connections.base import Connection, JobProgress, OnProgress, OwnWorker, announce_resumption
from ovbatch.connections.submission import Submission
from ovbatch_core.backend import Backend
from ovbatch_core.constants import Precision
from ovbatch_core.domain.jobs import Job, Status
from ovbatch_core.domain.workers import WorkerStatus
from ovbatch_core.errors import ModelError, OvbatchError, UnavailableError
from ovbatch_core.jobs.export import Export
from ovbatch_core.jobs.service import JobService
from ovbatch_core.jobs.status import can_go_on, has_able_worker, served_fingerprints
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.writers.destination import Output
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.process.config import ServedModel, worker_config
from ovbatch_worker.process.supervisor import LocalWorker, sign_off_dead_neighbours

log = logging.getLogger(__name__)

# After Ctrl-C the runner has this long to end its step and record its finished rows.
_GRACE_SECONDS = 1.5
_REFRESH_SECONDS = 1.0


class DatabaseConnection(Connection):
    def __init__(self, backend: Backend, own_worker: OwnWorker) -> None:
        self._backend = backend
        self._service = JobService(backend)
        self._own_worker = own_worker
        self._prepared = cache(self._prepare)
        self._kept: dict[ServedModel, LocalWorker] = {}  # one at most
        self._worker_life = ExitStack()

    def submit(self, submission: Submission) -> Batch:
        self._prepared.cache_clear()  # a checkpoint may have been overwritten since the last job
        with submission.as_file() as file:
            job = self._service.submit(submission.new_job(), submission.records(file), strict=submission.strict)
        return self.status(job.id)

    def submit_or_resume(self, submission: Submission) -> Batch:
        with submission.as_file() as file:
            key = submission.resume_key(file)
            for job in self._backend.jobs.resumable(key):
                if not can_go_on(job, self._fingerprints(job)):
                    log.info("%s has changed since %s began, so the rows run anew.", job.model, job.id)
                elif self._service.resume(job):
                    return announce_resumption(self.status(job.id), submission)
            job = self._service.submit(submission.new_job(key), submission.records(file), strict=submission.strict)
        if self._is_ours(job):
            # After intake, so that a bad file is reported before a long download.
            try:
                self._prepared(job.model, job.precision)
            except ModelError:
                self.delete(job.id)
                raise
        return self.status(job.id)

    def mark_delivered(self, job_id: str) -> None:
        self._backend.jobs.mark_delivered(job_id)

    def status(self, job_id: str) -> Batch:
        batch = self._service.status(job_id)
        if batch.status is Status.VALIDATING:
            self._backend.jobs.fail_abandoned_intakes()  # if its submitter has died, there may be no other to notice
            return self._service.status(job_id)
        return batch

    def newest(self, limit: int | None) -> list[Batch]:
        return self._service.describe(self._backend.jobs.newest(limit))

    def cancel(self, job_id: str) -> Batch:
        return self._service.cancel(job_id)

    def retry(self, job_id: str, overrides: Mapping[str, Any]) -> Batch:
        sign_off_dead_neighbours(self._backend)  # it ends a cancel that waits for one of them
        return self._service.retry(job_id, overrides)

    def delete(self, job_id: str) -> None:
        self._service.delete(job_id)

    def write_results(self, job_id: str, output: Output) -> None:
        output.write(Export(self._backend, self._backend.jobs.get(job_id), changed_only=output.changed_only))

    def can_work_on(self, batch: Batch) -> bool:
        job = self._backend.jobs.get(batch.id)
        return self._is_ours(job) and self._obstacle(job) is None

    def finish(self, job_id: str, on_progress: OnProgress) -> Batch:
        if not self._is_ours(self._backend.jobs.get(job_id)):
            self._leave_to_others(job_id)
            batch = self._wait_for_takeover(job_id, on_progress)
            if batch.status.is_final:
                return batch
            log.info("No other worker can run %s, so it goes on here.", job_id)
        job = self._backend.jobs.get(job_id)
        if obstacle := self._obstacle(job):
            raise obstacle
        try:
            self._work_on(job, on_progress)
        except BaseException:
            self.close()
            raise
        return self.wait(job_id, on_progress)

    def close(self) -> None:
        self._kept.clear()
        self._worker_life.close()

    def _poll(self, job_id: str) -> Batch:
        sign_off_dead_neighbours(self._backend)
        return self.status(job_id)

    def _wait_for_takeover(self, job_id: str, on_progress: OnProgress) -> Batch:
        """Where this process cannot run the model, a worker that is being restarted gets one lease to come back."""
        served_at, obstacle = time.monotonic(), None

        def can_take_over() -> bool:
            nonlocal served_at, obstacle
            if not self._is_ours(job := self._backend.jobs.get(job_id)):
                served_at = time.monotonic()
                return False
            obstacle = obstacle or self._obstacle(job)
            if obstacle and time.monotonic() - served_at > self._backend.settings.lease_seconds:
                raise OvbatchError(f"{job_id} is kept, but no worker can run it, nor can this process: {obstacle}")
            return obstacle is None

        return self.wait(job_id, on_progress, until=can_take_over)

    def _work_on(self, job: Job, on_progress: OnProgress) -> None:
        worker = self._worker_for(job)
        shared = worker.supervisor.state.shared
        batch, commits, read_at = Batch.of(job), shared.commits, time.monotonic()
        while not batch.status.is_final:
            on_progress(JobProgress(batch, shared.unrecorded_rows, shared.unrecorded_tokens))
            worker.tick()
            if shared.commits != commits or time.monotonic() - read_at > _REFRESH_SECONDS:
                commits, read_at = shared.commits, time.monotonic()
                with suppress(UnavailableError):
                    batch = Batch.of(self._backend.jobs.get(job.id))

    def _worker_for(self, job: Job) -> LocalWorker:
        """The worker is kept from job to job, since loading a model can take longer than a job does."""
        model = self._prepared(job.model, job.precision)
        if model not in self._kept:
            self.close()
            enter, own = self._worker_life.enter_context, self._own_worker
            config = enter(worker_config(self._backend.settings, [model], own.device, job_id=job.id))
            worker = LocalWorker(self._backend, config, grace_seconds=_GRACE_SECONDS, spawner=own.spawner)
            self._kept[model] = enter(worker)
        self._kept[model].turn_to(job.id)
        return self._kept[model]

    def _is_ours(self, job: Job) -> bool:
        """Whether it has work left that no other worker will do."""
        if job.status is not Status.IN_PROGRESS or self._backend.broker:
            return False
        return not has_able_worker(job, self._statuses())

    def _obstacle(self, job: Job) -> ModelError | None:
        """What keeps this process from running the job."""
        try:
            if can_go_on(job, self._own_fingerprints(job)):
                return None
        except ModelError as error:
            return error
        return ModelError(f"{job.model} has changed since {job.id} began; submit the rows again")

    def _statuses(self) -> list[WorkerStatus]:
        sign_off_dead_neighbours(self._backend)
        return self._backend.workers.statuses()

    def _fingerprints(self, job: Job) -> set[str]:
        """Of the job's model, as whoever would run it has it."""
        served = served_fingerprints(job, self._statuses())
        return served if served or self._backend.broker else self._own_fingerprints(job)

    def _own_fingerprints(self, job: Job) -> set[str]:
        return {self._prepared(job.model, job.precision).prepared.fingerprint}

    def _prepare(self, model: str | None, precision: Precision) -> ServedModel:
        assert model is not None, "intake publishes no job without one"
        folder, own = self._backend.settings.model_cache, self._own_worker
        prepared = prepare(model, folder, precision=precision, base=own.base, trust_remote_code=own.trust_remote_code)
        return ServedModel(model, prepared)
