"""A job's rows with their results, in input order, one window in memory at a time."""

from collections.abc import Iterator
from functools import cached_property

import pyarrow as pa

from ovbatch_core.backend import Backend
from ovbatch_core.domain.jobs import Job
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Row
from ovbatch_core.jobs.damage import Inspection
from ovbatch_core.storage.job_files import JobFiles

Answered = list[tuple[Row, Result]]

_ARITHMETIC = "ovbatch.arithmetic"


class Export:
    """The results that were recorded when it was made. It can be read more than once, and gives the same."""

    def __init__(self, backend: Backend, job: Job, *, changed_only: bool = False) -> None:
        self._files = JobFiles(backend.storage, job.id)
        self._recorded = [backend.shards.result_names(job.id, window) for window in range(job.windows)]
        # Read again, last: the claim behind any result listed above has by now set the job's fingerprint.
        self.job = backend.jobs.get(job.id)
        # Before any row goes out, since neither a pipe nor a download can take back its first half.
        Inspection(backend, self.job).require_intact()
        self._changed_only = changed_only
        self._arithmetic: set[str] = set()
        self.formats: set[str] = set()  # of the result files that have been read

    def windows(self) -> Iterator[Answered]:
        if len(self._recorded) == 1:
            yield self._only_window
        else:
            yield from map(self._answered, range(len(self._recorded)))

    def typed_schema(self) -> pa.Schema:
        """The columns whose types the input stated."""
        return self._files.typed_schema(len(self._recorded))

    def typed_columns(self, window: int, answered: Answered) -> pa.Table:
        return self._files.read_typed_columns(window, [row.number for row, _ in answered])

    def provenance(self) -> dict[str, str]:
        """Complete once the windows have been read, since each worker states its own arithmetic."""
        facts = {
            "ovbatch.job": self.job.id,
            "ovbatch.model": self.job.model,
            "ovbatch.fingerprint": self.job.fingerprint,
            "ovbatch.precision": self.job.precision,
            _ARITHMETIC: "; ".join(sorted(self._arithmetic)),
        }
        return {name: value for name, value in facts.items() if value}

    @cached_property
    def _only_window(self) -> Answered:
        return self._answered(0)

    def _answered(self, window: int) -> Answered:
        results = {result.row: result for name in self._recorded[window] for result in self._results_in(name)}
        answered = []
        for stored in self._files.read_window(window):
            if stored.error:
                answered.append((stored.load(), Result.failure(stored.number, stored.place, stored.error)))
            elif (result := results.get(stored.number)) and not (self._changed_only and result.reused):
                answered.append((stored.load(), result))
        return answered

    def _results_in(self, name: str) -> list[Result]:
        results, provenance = self._files.read_results(name)
        self.formats.add(provenance["ovbatch.format"])
        if _ARITHMETIC in provenance:
            self._arithmetic.add(provenance[_ARITHMETIC])
        return results
