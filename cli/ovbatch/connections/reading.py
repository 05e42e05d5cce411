"""Reads the rest of an input in a thread, so that `run` can work on its first rows meanwhile."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ovbatch_core.domain.jobs import Job
from ovbatch_core.errors import IngestEndedError, NotFoundError, OvbatchError
from ovbatch_core.jobs.service import JobService


class BackgroundReading:
    def __init__(self, service: JobService, job: Job, steps: Iterator[Job], open_input: ExitStack) -> None:
        self._service, self._job = service, job
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._read, args=(steps, open_input), daemon=True)
        self._thread.start()

    @contextmanager
    def beside_the_job(self) -> Iterator[None]:
        """Around a wait for the job. If the reading has ended the job, its error is the one to report."""
        try:
            yield
        except NotFoundError:
            self._raise_error()
            raise
        except BaseException:
            self.stop()
            raise
        self._raise_error()

    def stop(self) -> None:
        """The thread ends at its next window, which the job refuses."""
        with suppress(OvbatchError):
            self._service.stop_reading(self._job)

    def _raise_error(self) -> None:
        self._thread.join()
        if self._error:
            raise self._error

    def _read(self, steps: Iterator[Job], open_input: ExitStack) -> None:
        try:
            with open_input, suppress(IngestEndedError):  # the job's status tells why
                deque(steps, maxlen=0)
        except Exception as error:
            self._error = error
