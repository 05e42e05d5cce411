"""A job's rows with their results, in input order, one window in memory at a time."""

from collections.abc import Iterator

from ovbatch_core.backend import Backend
from ovbatch_core.job_files import JobFiles
from ovbatch_core.jobs import Job
from ovbatch_core.results import Result
from ovbatch_core.rows import Row

Answered = list[tuple[Row, Result]]


class Export:
    """The results that were recorded when it was made. It can be read more than once, and gives the same."""

    def __init__(self, backend: Backend, job: Job) -> None:
        self._files = JobFiles(backend.storage, job.id)
        self._recorded = [backend.shards.result_names(job.id, window) for window in range(job.windows)]
        # Read again, last: the claim behind any result listed above has by now set the job's fingerprint.
        self.job = backend.jobs.get(job.id)

    def windows(self) -> Iterator[Answered]:
        for window, names in enumerate(self._recorded):
            results = {result.row: result for name in names for result in self._files.read_results(name)}
            answered = []
            for stored in self._files.read_window(window):
                if stored.error:
                    answered.append((stored.load(), Result.failure(stored.number, stored.line, stored.error)))
                elif stored.number in results:
                    answered.append((stored.load(), results[stored.number]))
            yield answered
