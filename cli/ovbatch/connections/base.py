"""The operations on jobs that every connection offers."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from subprocess import Popen
from typing import Any

from ovbatch.connections.submission import Submission
from ovbatch_core.domain.read_options import Warn
from ovbatch_core.errors import UnavailableError
from ovbatch_core.jobs.preview.examples import Example
from ovbatch_core.protocol.follow import Cursor, ResultPage
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.writers.destination import Output
from ovbatch_worker.engines.device import Device

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class JobProgress:
    """A job's state, with the rows that the embedded worker has finished but not yet committed."""

    batch: Batch
    uncommitted_rows: int = 0
    uncommitted_tokens: int = 0


OnProgress = Callable[[JobProgress], None]


@dataclass(frozen=True)
class WorkerOptions:
    """For the embedded worker, which runs the jobs that no other worker will take."""

    device: Device = Device()  # noqa: RUF009 (it is frozen)
    base: str | None = None
    trust_remote_code: bool = False
    early_runner: Popen[bytes] | None = field(default=None, compare=False)  # a process that is already starting


class Connection(ABC):
    _worker_options: WorkerOptions
    local_device: Device | None = None  # that the embedded worker has run a job on

    @abstractmethod
    def submit(self, submission: Submission, warn: Warn = log.warning) -> Batch: ...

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

    @abstractmethod
    def new_results(self, job_id: str, cursor: Cursor) -> ResultPage: ...

    @abstractmethod
    def examples(self, job_id: str) -> list[Example]: ...

    def delivering(self, job_id: str, output: Output) -> AbstractContextManager[Callable[[], None]]:
        """Around the wait for a job. It gives the function to call once the job has completed."""

        def deliver() -> None:
            self.write_results(job_id, output)
            self.mark_delivered(job_id)

        return nullcontext(deliver)

    def would_run_locally(self, batch: Batch) -> bool:
        """Whether `finish` would run the job in the embedded worker."""
        return False

    def finish(self, job_id: str, on_progress: OnProgress) -> Batch:
        """Waits for the job to end, and runs it in the embedded worker if no other worker will."""
        self._leave_to_other_workers(job_id)
        return self.wait(job_id, on_progress)

    def wait(self, job_id: str, on_progress: OnProgress, *, until: Callable[[], bool] = lambda: False) -> Batch:
        """Until the job ends or `until` holds. After the first poll, an outage is waited out."""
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

    def follow(self, job_id: str, on_progress: OnProgress = lambda _: None) -> Iterator[str]:
        """Each row once, as lines of JSONL, until the job ends. After the first poll, an outage is waited out."""
        batch, cursor, delivered = self._poll(job_id), Cursor(), None
        while True:
            try:
                # The status comes first, so that no row of a job that has ended is left behind.
                batch = self._poll(job_id)
                state = (batch.status, batch.finished_rows)
                while state != delivered and (page := self.new_results(job_id, cursor)).cursor != cursor:
                    yield page.lines
                    cursor = page.cursor
                delivered = state
                on_progress(JobProgress(batch))
                if batch.status.is_final:
                    return
            except UnavailableError as error:
                on_progress(JobProgress(batch.model_copy(update={"waiting_reason": str(error)})))
            time.sleep(_POLL_SECONDS)

    def _poll(self, job_id: str) -> Batch:
        return self.status(job_id)

    def _leave_to_other_workers(self, job_id: str) -> None:
        if runner := self._worker_options.early_runner:  # it may hold a model, which another worker has too
            runner.kill()
            runner.wait()
        if self._worker_options != WorkerOptions() and not self.status(job_id).status.is_final:
            log.warning("Another worker runs %s, so its own flags for the device and the model apply.", job_id)


def log_resumption(batch: Batch, submission: Submission) -> Batch:
    done = f"{batch.finished_rows:,} of {batch.request_counts.total:,} rows are done"
    log.info("Resuming %s: %s.", batch.id, done)
    if batch.priority != submission.priority:
        log.warning("It keeps its priority, %d; for another, cancel it and run the command again.", batch.priority)
    return batch
