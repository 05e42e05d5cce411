"""The job that computes a sync's changes. It outlives a sync that is stopped, and the next one copies its results."""

import hashlib
import logging
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ovbatch.connections.base import Connection, OnProgress
from ovbatch.connections.submission import Submission
from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.errors import DamagedError, NotFoundError, OvbatchError
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.writers.destination import Output

log = logging.getLogger(__name__)


class SyncJob:
    """For the holder of the table's lock, to whom all jobs with this input's name belong."""

    def __init__(self, jobs: Connection, table: str, identity: str) -> None:
        self._jobs = jobs
        readable = re.sub(r"[^\w.-]", "_", table)[:40]
        self.input_name = f"sync-{readable}-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"

    def compute(
        self, source: Submission, requests: Path, results: Path, fingerprint: str, on_progress: OnProgress
    ) -> Batch:
        batch = self._submit(source, requests, self._keep_furthest(fingerprint))
        batch = self._jobs.finish(batch.id, on_progress)
        if batch.status != "completed":
            cause = f" ({batch.errors.data[0].message})" if batch.errors else ""
            raise OvbatchError(f"{batch.id} is {batch.status.value}{cause}, so the table is not changed")
        if batch.fingerprint != fingerprint:
            raise OvbatchError(
                f"{batch.id} ran on other files of {source.model} than this machine has, so the table is not changed; "
                "give the workers and this machine the same version"
            )
        self._jobs.write_results(batch.id, Output(results))
        return batch

    def delete_all(self) -> None:
        for batch in self._stored():
            self._delete(batch)

    def _submit(self, source: Submission, requests: Path, earlier: Batch | None) -> Batch:
        # The rows are mapped and cut already. That their choices came from a column still decides how they are read.
        choices = source.options.choices_column and "choices"
        changes = {"chunk": None, "overlap": 0, "stable_chunks": False, "choices_column": choices}
        options = source.new_job().options.model_copy(update=changes | {"reuse": earlier and earlier.id})
        reading = ReadOptions(format="jsonl", choices_column=choices)
        try:
            # The source has drawn its warnings, with the right lines.
            return self._jobs.submit(replace(source, path=requests, options=options, reading=reading), lambda _: None)
        except DamagedError:
            if earlier is None:
                raise
            log.warning("The results that an earlier sync left are damaged, so their rows run anew.")
            self._delete(earlier)
            return self._submit(source, requests, None)

    def _keep_furthest(self, fingerprint: str) -> Batch | None:
        """Of the jobs that stopped syncs have left, only the one with the most answers is kept."""
        stored = self._stored()
        usable = [batch for batch in stored if batch.fingerprint == fingerprint and batch.request_counts.completed]
        furthest = max(usable, key=lambda batch: batch.request_counts.completed, default=None)
        for batch in stored:
            if batch is not furthest:
                self._delete(batch)
            elif not batch.status.is_final:
                self._jobs.cancel(batch.id)
        return furthest

    def _stored(self) -> list[Batch]:
        return [batch for batch in self._jobs.newest(None) if batch.input_name == self.input_name]

    def _delete(self, batch: Batch) -> None:
        with suppress(NotFoundError):
            self._jobs.delete(batch.id)
