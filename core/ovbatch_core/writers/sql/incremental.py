"""Loads a job's results into a table as they are recorded.

The table's database lists the result files that it has taken, in the transaction that loads them. So each is loaded
once, whoever is killed and however many try.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator

from ovbatch_core.backend import Backend
from ovbatch_core.domain.jobs import Job
from ovbatch_core.errors import OvbatchError, UnavailableError, UsageError
from ovbatch_core.jobs.disk_map import DiskMap
from ovbatch_core.jobs.export import Export, Increment
from ovbatch_core.writers.arrow import ResultTables, Survey
from ovbatch_core.writers.columnar.inputs import InputColumns, input_windows, survey_input
from ovbatch_core.writers.flatten import declared_records
from ovbatch_core.writers.sql.dialects.base import Target
from ovbatch_core.writers.sql.merge import LoadCounts
from ovbatch_core.writers.sql.upsert import TableOutput

log = logging.getLogger(__name__)

_LOADED_FILES = "ovbatch_loaded"
_SHORTEST_PAUSE_SECONDS = 1.0


class _LoadedAlreadyError(Exception):
    pass


class IncrementalLoad:
    def __init__(self, backend: Backend, job_id: str, output: TableOutput) -> None:
        self._backend, self._job_id, self._output = backend, job_id, output
        self._key = f"{job_id}/{hashlib.sha256(output.name.encode()).hexdigest()[:12]}"
        self._counts = LoadCounts()
        self._survey: Survey | None = None
        self._seen: tuple[int, float | None] | None = None  # how far the job was at the last look
        self._is_put_off = False

    def catch_up(self) -> float:
        """Returns how long to wait before the next call. What cannot be loaded in parts is left to `finish`."""
        began, job = time.monotonic(), self._backend.jobs.get(self._job_id)
        # The types of the columns depend on all of the input, and on the kind of model.
        can_begin = not job.has_unread_input and (job.fingerprint or job.status.is_final)
        if can_begin and not self._is_put_off and self._seen != (job.counts.finished, job.ended_at):
            try:
                self._load_new_files()
                self._seen = job.counts.finished, job.ended_at
            except _LoadedAlreadyError:
                return 0.0
            except UnavailableError:
                raise
            except OvbatchError as error:
                self._is_put_off = True
                if not job.status.is_final:
                    log.warning("The rows are not loaded as they finish, and the load is tried at the end: %s", error)
        return max(time.monotonic() - began, _SHORTEST_PAUSE_SECONDS)

    def finish(self, on_loaded: Callable[[], object]) -> None:
        """For a job that has completed."""
        while not self.catch_up():
            pass
        if self._is_put_off:
            self._output.write(Export(self._backend, self._backend.jobs.get(self._job_id)))
        else:
            self._output.report(self._counts)
        on_loaded()
        with self._output.open() as target:
            self._forget(target)

    def _load_new_files(self) -> None:
        recorded = self._backend.shards.result_names_by_window(self._job_id)
        job = self._backend.jobs.get(self._job_id)  # after the files, so that it has their calibration
        with self._output.open() as target:
            loaded = self._loaded_files(target)
        for window in range(job.windows):
            names = [name for name in recorded.get(window, ()) if name not in loaded]
            # The rows that failed validation go with the window's first results, or else at the end.
            refused = [f"input-{window}"] * bool(f"input-{window}" not in loaded and (names or job.status.is_final))
            if names or refused:
                self._load(
                    job, Increment(self._backend, job, window, names, has_refused_rows=bool(refused)), names + refused
                )

    def _load(self, job: Job, results: Increment, names: list[str]) -> None:
        self._survey = self._survey or survey_input(_with_distinct_ids(input_windows(results, declared_records(job))))
        tables, entries = ResultTables(results, self._survey), ", ".join(f"('{self._key}', '{name}')" for name in names)
        with self._output.open() as target:
            counts = self._output.load(target, tables.schema, tables)
            files = target.table(self._list_name())
            target.execute(f"CREATE TABLE IF NOT EXISTS {files} (job text, file text, PRIMARY KEY (job, file))")
            if target.execute(f"INSERT INTO {files} VALUES {entries} ON CONFLICT DO NOTHING") < len(names):
                raise _LoadedAlreadyError
        self._counts += counts

    def _loaded_files(self, target: Target) -> set[str]:
        """None count once the user has dropped or emptied the table."""
        name = self._output.name
        if not (target.columns_of(name) and target.query(f"SELECT 1 FROM {target.table(name)} LIMIT 1")):
            self._forget(target)
        if not target.columns_of(self._list_name()):
            return set()
        query = f"SELECT file FROM {target.table(self._list_name())} WHERE job = '{self._key}'"
        return {file for (file,) in target.query(query)}

    def _forget(self, target: Target) -> None:
        if target.columns_of(self._list_name()):
            target.lock(self._output.name)
            target.execute(f"DELETE FROM {target.table(self._list_name())} WHERE job = '{self._key}'")

    def _list_name(self) -> str:
        schema, dot, _ = self._output.name.rpartition(".")
        return f"{schema}{dot}{_LOADED_FILES}"


def _with_distinct_ids(windows: Iterator[InputColumns]) -> Iterator[InputColumns]:
    """Which of the rows that share an id is loaded depends on which of them succeed."""
    seen = DiskMap()
    for inputs in windows:
        if not all(seen.add(custom_id.encode()) for custom_id in inputs.custom_ids() if custom_id is not None):
            raise UsageError("some rows share an id")
        yield inputs
