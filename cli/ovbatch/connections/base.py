"""The way to the jobs that the settings name, and what every such way can do."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from ovbatch.connections.submission import Submission
from ovbatch_core.errors import UnavailableError
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.settings import Settings, read_settings
from ovbatch_core.writers.destination import Output
from ovbatch_worker.engines.device import Device
from ovbatch_worker.process.spawn import Spawner

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class JobProgress:
    """A job's state, with the rows that a worker in this process has finished but not yet recorded."""

    batch: Batch
    unrecorded_rows: int = 0
    unrecorded_tokens: int = 0


OnProgress = Callable[[JobProgress], None]


@dataclass(frozen=True)
class OwnWorker:
    """How this process prepares and runs a model, for the jobs that no other worker will take."""

    device: Device = Device()  # noqa: RUF009 (it is frozen)
    base: str | None = None
    trust_remote_code: bool = False
    spawner: Spawner = field(default_factory=Spawner, compare=False)


class Connection(ABC):
    _own_worker: OwnWorker

    @abstractmethod
    def submit(self, submission: Submission) -> Batch: ...

    @abstractmethod
    def submit_or_resume(self, submission: Submission) -> Batch:
        """The job that the same submission made earlier, if its results were never delivered; or a new one."""

    @abstractmethod
    def mark_delivered(self, job_id: str) -> None: ...

    @abstractmethod
    def status(self, job_id: str) -> Batch: ...

    @abstractmethod
    def newest(self, limit: int | None) -> list[Batch]: ...

    @abstractmethod
    def cancel(self, job_id: str) -> Batch: ...

    @abstractmethod
    def retry(self, job_id: str, overrides: Mapping[str, Any]) -> Batch: ...

    @abstractmethod
    def delete(self, job_id: str) -> None: ...

    @abstractmethod
    def write_results(self, job_id: str, output: Output) -> None:
        """The rows that are finished, whether or not the job is."""

    def can_work_on(self, batch: Batch) -> bool:
        """Whether `finish` would run the job in this process's own worker."""
        return False

    def finish(self, job_id: str, on_progress: OnProgress) -> Batch:
        """Sees the job to its end: by working on it where no other worker will, else by waiting."""
        self._leave_to_others(job_id)
        return self.wait(job_id, on_progress)

    def wait(self, job_id: str, on_progress: OnProgress, *, until: Callable[[], bool] = lambda: False) -> Batch:
        """Until the job ends or the condition holds, through any outage after the first answer."""
        batch = self._poll(job_id)
        while not batch.status.is_final:
            on_progress(JobProgress(batch))
            time.sleep(_POLL_SECONDS)
            try:
                batch = self._poll(job_id)
                if until():
                    return batch
            except UnavailableError as error:
                batch = batch.model_copy(update={"waiting_reason": str(error)})
        on_progress(JobProgress(batch))
        return batch

    def _poll(self, job_id: str) -> Batch:
        return self.status(job_id)

    def _leave_to_others(self, job_id: str) -> None:
        self._own_worker.spawner.close()
        if self._own_worker != OwnWorker() and not self.status(job_id).status.is_final:
            log.warning("Another worker runs %s, so its own flags for the device and the model apply.", job_id)


def announce_resumption(batch: Batch, submission: Submission) -> Batch:
    done = f"{batch.finished_rows:,} of {batch.request_counts.total:,} rows are done"
    log.info("Resuming %s: %s.", batch.id, done)
    if batch.priority != submission.priority:
        log.warning("It keeps its priority, %d; for another, cancel it and run the command again.", batch.priority)
    return batch


@contextmanager
def connect(settings: Settings | None = None, own_worker: OwnWorker | None = None) -> Iterator[Connection]:
    settings, own_worker = settings or read_settings(), own_worker or OwnWorker()
    if settings.url:
        from ovbatch.connections.http import HttpConnection

        with closing(HttpConnection(settings.url, settings.api_key, own_worker)) as remote:
            yield remote
    else:
        from ovbatch.connections.database import DatabaseConnection
        from ovbatch_core.backend import Backend

        with Backend(settings) as backend, closing(DatabaseConnection(backend, own_worker)) as connection:
            yield connection
