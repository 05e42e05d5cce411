"""The jobs of one evaluation: all on one version of the model, and resumable until the evaluation has ended."""

import json
import logging
import weakref
from collections.abc import Sequence
from contextlib import ExitStack

from ovbatch.connections import connect
from ovbatch.connections.base import WorkerOptions
from ovbatch.connections.submission import Submission
from ovbatch.terminal.progress import progress_display
from ovbatch.terminal.reports import summary
from ovbatch_core.constants import Precision
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import OvbatchError
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.scratch import scratch_folder
from ovbatch_core.settings import Settings
from ovbatch_core.writers.destination import Output

log = logging.getLogger(__name__)


class EvaluationJobs:
    def __init__(
        self,
        settings: Settings,
        model: str,
        precision: Precision,
        worker_options: WorkerOptions,
        fingerprint: str | None,
    ) -> None:
        self.fingerprint = fingerprint
        self.ids: list[str] = []
        self._model, self._precision = model, precision
        resources = ExitStack()
        self._connection = resources.enter_context(connect(settings, worker_options))
        # The harness never closes a backend, and a worker must not outlive it.
        self._disconnect = weakref.finalize(self, resources.close)

    def run(self, name: str, rows: Sequence[Fields]) -> list[Fields]:
        """One result for each row, or an error: a score over some of the requests would mislead."""
        if not rows:
            return []
        with scratch_folder() as folder:
            requests, results = folder / f"lm-eval-{name}.jsonl", folder / "results.jsonl"
            with requests.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)
            batch = self._finish(Submission(requests, model=self._model, precision=self._precision, strict=True))
            self._connection.write_results(batch.id, Output(results))
            with results.open("rb") as stream:
                answers = [json.loads(line) for line in stream]
        if fault := next((answer["error_message"] for answer in answers if answer["error_code"]), None):
            counts = f"{batch.request_counts.failed:,} of the {len(rows):,} rows of {batch.id} failed"
            raise OvbatchError(f"{counts}; {fault}; after `ovbatch retry {batch.id}`, the same command goes on")
        return answers

    def close(self, *, is_delivered: bool) -> None:
        """Jobs that are not delivered serve the next evaluation that makes the same requests."""
        try:
            for job_id in self.ids if is_delivered and self._disconnect.alive else ():
                self._connection.mark_delivered(job_id)
        finally:
            self._disconnect()

    def _finish(self, submission: Submission) -> Batch:
        batch = self._connection.submit_or_resume(submission)
        with progress_display() as display:
            batch = self._connection.finish(batch.id, display.update)
        log.info("%s", summary(batch, speed=display.speed))
        if batch.status != "completed":
            causes = "".join(f": {error.message}" for error in batch.errors.data) if batch.errors else ""
            raise OvbatchError(f"the evaluation cannot go on, as {batch.id} is {batch.status.value}{causes}")
        self.fingerprint = self.fingerprint or batch.fingerprint
        if batch.fingerprint != self.fingerprint:
            # Otherwise the next attempt could resume the same mix of versions.
            for job_id in [*self.ids, batch.id]:
                self._connection.mark_delivered(job_id)
            raise OvbatchError(
                f"{self._model} changed during the evaluation, from the fingerprint {self.fingerprint} to "
                f"{batch.fingerprint} in {batch.id}; serve one version of it, and evaluate again"
            )
        if batch.id not in self.ids:
            self.ids.append(batch.id)
        return batch
