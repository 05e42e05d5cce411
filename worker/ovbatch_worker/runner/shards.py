"""A leased shard: it submits its rows to the executor, collects their results, and writes them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ovbatch_core.db.shards import Commit
from ovbatch_core.domain.auto import NO_AUTO_COUNTS, AutoCounts
from ovbatch_core.domain.jobs import Job, JobCounts, Lease
from ovbatch_core.domain.requests import Request
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Row
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.jobs.counts import row_counts
from ovbatch_core.protocol import shapes
from ovbatch_core.storage.blobs import Storage
from ovbatch_core.storage.job_files import JobFiles
from ovbatch_worker.engines.base import Outcome
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.inference.executor import ActiveRequest, Executor
from ovbatch_worker.inference.plan import Plan
from ovbatch_worker.inference.planner import Planner
from ovbatch_worker.runner.auto.drafts import Drafts
from ovbatch_worker.runner.auto.jobs import AutoJob
from ovbatch_worker.runner.engine_choice import on_one_engine

MAX_CRASHES_ALONE = 2

_Duplicates = list[tuple[Row, Request]]
"""Rows with identical requests, which are computed once."""


class ActiveShard:
    def __init__(
        self,
        lease: Lease,
        rows: list[Row],
        engines: ModelEngines,
        executor: Executor,
        auto_job: AutoJob | None,
        *,
        is_embedded: bool = False,
    ) -> None:
        self.lease = lease
        self.counts = JobCounts()
        self.is_closed = False  # no more results will come
        self._rows = rows
        self._engines = engines
        self._executor = executor
        self._auto_job = auto_job
        self._is_embedded = is_embedded
        self._drafts: Drafts | None = None
        self._submitted: list[ActiveRequest] = []
        self._results: list[Result] = []
        self._result_name: str | None = None
        self._progress = (0, 0)

    def submit(self, answered: dict[bytes | None, tuple[Result, Sequence[Outcome]]]) -> None:
        """It takes the answers that the job already has out of `answered`."""
        job = self.lease.job
        planner = Planner(self._engines.model, self._engines.tokenizer, job.options)
        calibrated = NO_AUTO_COUNTS
        if self._auto_job:
            self._drafts = Drafts(self.lease, self._auto_job, self._engines, self._executor)
            calibrated = AutoCounts(exact_only=Counter(["calibration"]))
        distinct, plans, planned = self._distinct_requests(), list[Plan](), list[_Duplicates]()
        planner.tokenise_ahead([duplicates[0][1] for duplicates in distinct])
        for duplicates in distinct:
            row, request = duplicates[0]
            if answered and (known := answered.pop(request.cache_key(), None)):
                self._on_done(duplicates, *known, calibrated)
                continue
            try:
                plans.append(planner.plan(request, f"{job.id}/{row.number}"))
            except RowError as error:
                self._on_done(duplicates, error, ())
            else:
                planned.append(duplicates)
        plans = on_one_engine(plans, self._engines, job, is_embedded=self._is_embedded)
        for plan, duplicates in zip(plans, planned, strict=True):
            on_done = partial(self._on_done, duplicates)
            if self._drafts:
                self._drafts.submit(plan, [row for row, _ in duplicates], on_done)
            else:
                self._submitted.append(self._executor.submit(plan, self._engines, on_done))

    def review_drafts(self) -> None:
        if self._drafts:
            self._drafts.review()

    def close(self) -> None:
        """Cancels the rows that are not finished."""
        for active in self._submitted:
            self._executor.cancel(active)
        if self._drafts:
            self._drafts.cancel()
        self.is_closed = True

    def write_results(self, storage: Storage) -> Commit | None:
        """What to commit: the finished rows, and the rest to hand back. None if no row has finished."""
        if not self._results:
            return None
        # Written once only: if an earlier commit went through unacknowledged, readers already have this file.
        if self._result_name is None:
            files = JobFiles(storage, self.lease.job.id)
            self._result_name = files.write_results(self.lease, self._results, self.counts, self._provenance())
        finished = {result.row for result in self._results}
        return Commit(
            lease=self.lease,
            result_name=self._result_name,
            counts=self.counts,
            failures={result.row: result.error_code for result in self._results if result.error_code},
            unfinished=[row.number for row in self._rows if row.number not in finished],
        )

    @property
    def shown_progress(self) -> tuple[int, int]:
        """Rows and their tokens. Drafts count, or a progress bar would stand still until the shard's end."""
        drafts, counts = self._drafts.unsettled if self._drafts else {}, self.counts
        return counts.finished + len(drafts), counts.prompt_tokens + counts.completion_tokens + sum(drafts.values())

    def take_progress(self) -> tuple[int, int]:
        """The rows that have finished and the tokens that were computed for them, since the last call."""
        (rows, tokens), self._progress = self._progress, (len(self._results), self.counts.computed_tokens)
        return self._progress[0] - rows, self._progress[1] - tokens

    def _distinct_requests(self) -> list[_Duplicates]:
        """Groups the rows by request. Invalid and reused rows need no engine, and get their result here."""
        job, groups = self.lease.job, dict[bytes | int, _Duplicates]()
        for row in self._rows:
            try:
                if self.lease.crashes >= MAX_CRASHES_ALONE:
                    raise RowError(ErrorCode.ENGINE_CRASHED, "the engine crashed or hung on this row, twice and alone")
                request = shapes.parse_request(job.shape, row.fields, job.options)
            except RowError as error:
                self._add(row, Result.failure(row.number, row.place, error))
                continue
            if row.earlier and row.earlier.fingerprint == self._engines.model.fingerprint:
                self._add(row, replace(row.earlier.result, row=row.number, reused=True))
            else:
                groups.setdefault(request.cache_key() or row.number, []).append((row, request))
        return list(groups.values())

    def _on_done(
        self,
        duplicates: _Duplicates,
        answer: Result | RowError,
        outcomes: Sequence[Outcome],
        auto: AutoCounts = NO_AUTO_COUNTS,
    ) -> None:
        if auto and isinstance(answer, Result):
            self.counts.auto += auto
        for index, (row, _) in enumerate(duplicates):
            if isinstance(answer, RowError):
                self._add(row, Result.failure(row.number, row.place, answer))
            else:
                self._add(row, replace(answer, row=row.number), () if index else outcomes)
                self.counts.repeated += index > 0

    def _add(self, row: Row, result: Result, outcomes: Sequence[Outcome] = ()) -> None:
        self._results.append(result)
        self.counts.include(_counts_of(self.lease.job, row, result, outcomes))
        self.is_closed = len(self._results) == len(self._rows)

    def _provenance(self) -> dict[str, str]:
        model, device = self._engines.model, self._engines.device
        arithmetic = device.arithmetic(model.precision)
        if self._drafts and (draft := self._drafts.draft_engines):
            arithmetic += f" after {draft.model.precision} drafts in {device.arithmetic(draft.model.precision)}"
        return {
            "ovbatch.fingerprint": model.fingerprint,
            "ovbatch.precision": self.lease.job.precision,
            "ovbatch.arithmetic": arithmetic,
        }


def _counts_of(job: Job, row: Row, result: Result, outcomes: Sequence[Outcome] = ()) -> JobCounts:
    """A row that was copied from another has no outcomes, since nothing was computed for it."""
    counts = row_counts(job, row.fields, result)
    for outcome in () if result.error_code else outcomes:
        counts.computed_tokens += outcome.computed_tokens
        counts.estimated_tokens += outcome.computed_tokens * outcome.is_estimate
        counts.shared_tokens += outcome.shared_tokens
    return counts
