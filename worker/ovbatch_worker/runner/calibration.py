"""Measures a model's bias for each label on a sample of a job's rows, before any of the job's shards runs."""

import heapq
import math
import random
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ovbatch_core.domain.jobs import Job, Lease
from ovbatch_core.domain.questions import measure_bias
from ovbatch_core.domain.requests import Request
from ovbatch_core.domain.results import Result
from ovbatch_core.errors import RowError
from ovbatch_core.protocol import shapes
from ovbatch_core.storage.job_files import JobFiles
from ovbatch_worker.engines.base import Outcome
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.inference.executor import ActiveRequest, Executor
from ovbatch_worker.inference.planner import Planner
from ovbatch_worker.runner.shards import MAX_CRASHES_ALONE

_MIN_SAMPLE_ROWS = 128
_SAMPLE_ROWS_PER_LABEL = 16
_MAX_WINDOWS_READ = 16


def needs_calibration(lease: Lease) -> bool:
    """Not for a row that is about to fail for its crashes: the sample may be their cause, and the job must end."""
    options = lease.job.options
    return options.calibrate and options.label_bias is None and lease.crashes < MAX_CRASHES_ALONE


def read_sample(files: JobFiles, job: Job) -> list[Request]:
    """The same rows on every worker, drawn from all over the file, which may be sorted by label."""
    labels = max(len(question.labels) for question in job.options.questions)
    windows = range(0, job.windows, math.ceil(job.windows / _MAX_WINDOWS_READ))
    rows = (row for window in windows for row in files.read_window(window) if not row.error)
    draw = random.Random(0).random
    sample = heapq.nsmallest(max(_MIN_SAMPLE_ROWS, _SAMPLE_ROWS_PER_LABEL * labels), rows, key=lambda _: draw())
    return [shapes.parse_request(job.shape, row.load().fields, job.options) for row in sample]


class Calibration:
    def __init__(self, job: Job, sample: Sequence[Request], engines: ModelEngines, executor: Executor) -> None:
        self.job = job
        # By cache key. The job's shards take these, so that the sample is not computed twice.
        self.answers: dict[bytes | None, tuple[Result, Sequence[Outcome]]] = {}
        self._executor = executor
        self._keys = [request.cache_key() for request in sample]
        self._unanswered = 0
        self._submitted: list[ActiveRequest] = []
        planner = Planner(engines.model, engines.tokenizer, job.options)
        for key, request in dict(zip(self._keys, sample, strict=True)).items():
            with suppress(RowError):  # the row's own shard reports it
                plan = planner.plan(request, "")
                self._unanswered += 1
                self._submitted.append(executor.submit(plan, engines, partial(self._on_done, key)))

    @property
    def is_done(self) -> bool:
        return not self._unanswered

    def bias(self) -> tuple[float, ...]:
        return measure_bias(
            self.job.options.questions, [self.answers[key][0] for key in self._keys if key in self.answers]
        )

    def cancel(self) -> None:
        for active in self._submitted:
            self._executor.cancel(active)

    def _on_done(self, key: bytes | None, answer: Result | RowError, outcomes: Sequence[Outcome]) -> None:
        self._unanswered -= 1
        if isinstance(answer, Result):
            self.answers[key] = answer, outcomes
