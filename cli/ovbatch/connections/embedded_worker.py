"""The worker that a command or the Python client starts for itself, for a job that no other worker will run."""

import time
from contextlib import ExitStack, suppress
from functools import cache

from ovbatch.connections.base import JobProgress, OnProgress, WorkerOptions
from ovbatch_core.constants import Precision
from ovbatch_core.domain.jobs import Job, Status
from ovbatch_core.errors import UnavailableError
from ovbatch_core.jobs.service import JobService
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_worker.process.config import ServedModel, worker_config
from ovbatch_worker.process.models import prepare_served
from ovbatch_worker.process.supervisor import Supervisor
from ovbatch_worker.process.upkeep import deregister_dead_local_workers

# After Ctrl-C the runner has this long to end its step and commit its finished rows.
_GRACE_SECONDS = 1.5
_REFRESH_SECONDS = 1.0


class EmbeddedWorker:
    """It keeps running from job to job, since loading a model can take longer than a job does."""

    def __init__(self, service: JobService, options: WorkerOptions) -> None:
        self._service = service
        self._backend = service.backend
        self._options = options
        self._prepared = cache(self._prepare)
        self._running: dict[ServedModel, Supervisor] = {}  # one at most
        self._resources = ExitStack()

    def prepare_model(self, job: Job) -> str:
        """Returns the fingerprint of the job's model on this machine."""
        return self._prepared(job.model, job.precision).prepared.fingerprint

    def forget_models(self) -> None:
        self._prepared.cache_clear()

    def deregister_dead_workers(self) -> None:
        deregister_dead_local_workers(self._backend)

    def run(self, job: Job, on_progress: OnProgress) -> None:
        """Until the job ends. An error or an interrupt stops the worker."""
        try:
            self._supervise(self._worker_for(job), job, on_progress)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._running.clear()
        self._resources.close()

    def _supervise(self, worker: Supervisor, job: Job, on_progress: OnProgress) -> None:
        batch, commits, read_at = Batch.of(job), worker.progress.commits, time.monotonic()
        while not (batch.status.is_final or batch.status is Status.FINALIZING):
            progress = worker.progress
            on_progress(JobProgress(batch, progress.uncommitted_rows, progress.uncommitted_tokens))
            worker.tick()
            if worker.progress.commits != commits or time.monotonic() - read_at > _REFRESH_SECONDS:
                commits, read_at = worker.progress.commits, time.monotonic()
                with suppress(UnavailableError):
                    batch = Batch.of(self._service.get(job.id))

    def _worker_for(self, job: Job) -> Supervisor:
        model = self._prepared(job.model, job.precision)
        if model not in self._running:
            self.stop()
            enter, options = self._resources.enter_context, self._options
            config = enter(worker_config(self._backend.settings, [model], options.device, job_id=job.id))
            worker = Supervisor(self._backend, config, grace_seconds=_GRACE_SECONDS, early_runner=options.early_runner)
            self._running[model] = enter(worker)
        self._running[model].switch_to(job.id)
        return self._running[model]

    def _prepare(self, name: str | None, precision: Precision) -> ServedModel:
        assert name is not None, "ingest publishes no job without a model"
        settings, options = self._backend.settings, self._options
        return prepare_served(
            name,
            name,
            precision,
            settings,
            options.device,
            base=options.base,
            trust_remote_code=options.trust_remote_code,
        )
