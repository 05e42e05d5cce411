"""A job's rows with their results, in input order, one window in memory at a time."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from ovbatch_core.backend import Backend
from ovbatch_core.domain.jobs import Job, Status
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Row
from ovbatch_core.jobs.damage import Inspection
from ovbatch_core.storage.job_files import ARITHMETIC, WIDTHS, JobFiles

Answered = list[tuple[Row, Result]]


class Export:
    """The results that were recorded when it was made. It can be read more than once, and gives the same."""

    # The widths of the vectors, where the export is of every row of a completed job, and its files state them.
    widths: set[int] | None = None
    _has_refused_rows = True

    def __init__(self, backend: Backend, job: Job, *, changed_only: bool = False) -> None:
        self._files = JobFiles(backend.storage, job.id)
        self._recorded = [backend.shards.result_names(job.id, window) for window in range(job.windows)]
        # Read again, last: the claim behind any result listed above has by now set the job's fingerprint.
        self.job = backend.jobs.get(job.id)
        # Before any row goes out, since neither a pipe nor a download can take back its first half.
        inspection = Inspection(backend, self.job)
        inspection.require_intact()
        self._changed_only = changed_only
        self._arithmetic: set[str] = set()
        self.formats: set[str] = set()  # of the result files that have been read
        is_whole = job.status is Status.COMPLETED and job == self.job and not changed_only
        if is_whole and None not in inspection.provenance[WIDTHS]:
            self.widths = {int(width) for stated in inspection.provenance[WIDTHS] for width in str(stated).split()}
            self._arithmetic.update(filter(None, inspection.provenance[ARITHMETIC]))

    def windows(self) -> Iterator[Answered]:
        if len(self._recorded) == 1:
            yield self._only_window
        else:
            yield from map(self._answered, range(len(self._recorded)))

    def inputs(self, window: int) -> pa.Table:
        """The number and the JSON of every row of the window, finished or not."""
        return self._files.read_window_fields(window)

    def result_columns(self, window: int, names: Sequence[str]) -> pa.Table:
        """These fields of `Result`, for each finished row of the window."""
        columns = ["row", *names]
        parts = [self._files.read_result_columns(name, columns) for name in self._recorded[window]]
        if self.job.counts.failed:
            parts.append(self._files.read_refusals(window).select(columns))
        results = pa.concat_tables(parts)
        _, from_the_end = np.unique(results["row"].to_numpy()[::-1], return_index=True)  # the last one counts
        return results.take(len(results) - 1 - from_the_end)

    def typed_schema(self) -> pa.Schema:
        """The columns whose types the input stated."""
        return self._files.typed_schema(self.job.windows)

    def typed_columns(self, window: int, rows: Sequence[int]) -> pa.Table:
        return self._files.read_typed_columns(window, rows)

    def provenance(self) -> dict[str, str]:
        """Complete once the windows have been read, since each worker states its own arithmetic."""
        facts = {
            "ovbatch.job": self.job.id,
            "ovbatch.model": self.job.model,
            "ovbatch.fingerprint": self.job.fingerprint,
            "ovbatch.precision": self.job.precision,
            "ovbatch.auto": json.dumps(vars(self.job.counts.auto)) if self.job.precision == "auto" else None,
            ARITHMETIC: "; ".join(sorted(self._arithmetic)),
        }
        return {name: value for name, value in facts.items() if value}

    @cached_property
    def _only_window(self) -> Answered:
        return self._answered(0)

    def _answered(self, window: int) -> Answered:
        results = {result.row: result for name in self._recorded[window] for result in self._results_in(name)}
        answered = []
        for stored in self._files.read_window(window):
            if stored.error and self._has_refused_rows:
                answered.append((stored.load(), Result.failure(stored.number, stored.place, stored.error)))
            elif (result := results.get(stored.number)) and not (self._changed_only and result.reused):
                answered.append((stored.load(), result))
        return answered

    def _results_in(self, name: str) -> list[Result]:
        results, provenance = self._files.read_results(name)
        self.formats.add(provenance["ovbatch.format"])
        if ARITHMETIC in provenance:
            self._arithmetic.add(provenance[ARITHMETIC])
        return results


class Increment(Export):
    """Some of one window's result files, and perhaps its rows that failed validation."""

    def __init__(self, backend: Backend, job: Job, window: int, names: list[str], *, has_refused_rows: bool) -> None:
        self._files, self.job = JobFiles(backend.storage, job.id), job
        self._recorded = [[]] * window + [names]
        self._has_refused_rows, self._changed_only = has_refused_rows, False
        self._arithmetic, self.formats = set(), set()
        self._rows = self._answered(window)

    def windows(self) -> Iterator[Answered]:
        yield from [[]] * (len(self._recorded) - 1)
        yield self._rows

    def typed_schema(self) -> pa.Schema:
        return self._files.typed_schema(1)
