"""The results that a job has recorded since a reader last asked."""

from collections.abc import Collection, Iterator
from itertools import chain

from ovbatch_core.backend import Backend
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Row
from ovbatch_core.jobs.export import Answered, Export
from ovbatch_core.protocol.follow import Cursor
from ovbatch_core.storage.job_files import JobFiles


class NewResults(Export):
    """Those of the first window that has any, for the JSONL writer. `cursor` is the place after them."""

    def __init__(self, backend: Backend, job_id: str, cursor: Cursor) -> None:
        self._files = JobFiles(backend.storage, job_id)
        self.job, self.cursor = backend.jobs.get(job_id), cursor
        self._window: int | None = None
        has_ended, first = self.job.status.is_final, cursor.first_open_window
        # The first claim tells the kind of model, on which even the columns of a refused row depend.
        for window in range(first, self.job.windows if self.job.fingerprint or has_ended else 0):
            delivered = cursor.result_files.get(window)
            has_news = len(backend.shards.result_names(job_id, window)) > len(delivered or ())
            if window != first and not has_news and not (has_ended and delivered is None):
                continue
            self._shards = backend.shards.of_window(job_id, window)
            names = [shard.result_name for shard in self._shards if shard.result_name]
            files = cursor.result_files | {window: names}
            if is_closed := window == first and len(names) == len(self._shards):
                del files[window]
            self.cursor = Cursor(first_open_window=first + is_closed, result_files=files)
            if self.cursor != cursor:
                self._window, self._delivered = window, delivered
                self.job = backend.jobs.get(job_id)  # the calibration behind these results is stored by now
                break

    def windows(self) -> Iterator[Answered]:
        yield list(self)

    def __iter__(self) -> Iterator[tuple[Row, Result]]:
        """It reads one shard at a time."""
        if self._window is None:
            return iter(())
        refused = self._refused(self._window) if self._delivered is None and self.job.counts.failed else ()
        return chain(self._recorded_since(self._window, set(self._delivered or ())), refused)

    def _recorded_since(self, window: int, delivered: Collection[str]) -> Iterator[tuple[Row, Result]]:
        for index, shard in enumerate(self._shards):
            if shard.result_name and shard.result_name not in delivered:
                retried = {row for newer in self._shards[index + 1 :] for row in newer.rows or ()}
                results = {result.row: result for result in self._files.read_results(shard.result_name)[0]}
                rows = self._files.read_row_group(window, shard.row_group, list(results))
                for row in sorted(rows, key=lambda row: row.number):
                    if row.number not in retried:
                        yield row, results[row.number]

    def _refused(self, window: int) -> Iterator[tuple[Row, Result]]:
        for stored in self._files.read_window(window):
            if stored.error:
                yield stored.load(), Result.failure(stored.number, stored.place, stored.error)
