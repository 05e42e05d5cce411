"""One shard's drafts, from their first pass until each stands or is replaced by its exact answer.

They are judged together once all are in. So the close ones fill the exact engine's steps, and a threshold that one
of them widens applies to all the others.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ovbatch_core.domain.auto import NO_AUTO_COUNTS, AutoCounts, ExactReason
from ovbatch_core.domain.jobs import Lease
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Row
from ovbatch_core.errors import ModelError, RowError
from ovbatch_worker.engines.base import Outcome
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.inference.executor import ActiveRequest, Executor, OnDone
from ovbatch_worker.inference.plan import Plan
from ovbatch_worker.runner.auto.decisions import DecisionReader, Decisions, reader_for, with_runners_up
from ovbatch_worker.runner.auto.jobs import AutoJob
from ovbatch_worker.runner.auto.margins import has_changed
from ovbatch_worker.runner.auto.thresholds import Check

log = logging.getLogger(__name__)

OnAnswer = Callable[[Result | RowError, Sequence[Outcome], AutoCounts], None]


@dataclass(frozen=True)
class _Request:
    row: Row
    plan: Plan
    read: DecisionReader
    on_answer: OnAnswer


@dataclass(frozen=True)
class _Draft:
    request: _Request
    result: Result
    outcomes: Sequence[Outcome]
    decisions: Decisions


class Drafts:
    def __init__(self, lease: Lease, auto_job: AutoJob, exact_engines: ModelEngines, executor: Executor) -> None:
        self._job = lease.job
        self._auto_job = auto_job
        self._reason_for_none = auto_job.reason_for_no_draft(lease)
        self._exact_engines = exact_engines
        self._executor = executor
        self._submitted: list[ActiveRequest] = []
        self._unanswered = 0
        self._held: dict[int, _Draft] = {}  # by row
        self._failed: list[_Request] = []
        self.unsettled: dict[int, int] = {}  # the tokens of each row that has a draft and no final answer
        self.draft_engines: ModelEngines | None = None  # once a row has gone to them

    def submit(self, plan: Plan, rows: Sequence[Row], on_answer: OnAnswer) -> None:
        """All of `rows` make the plan's request. `on_answer` gets its final answer."""
        read = reader_for(plan.request, [row.fields for row in rows], self._job, self._exact_engines.model)
        if read is None or self._reason_for_none:
            reason = self._reason_for_none if read else None
            self._submit_exact_only(plan, reason or "no_decision", on_answer)
            return
        engines = self._auto_job.draft_engines
        assert engines is not None
        request = _Request(rows[0], with_runners_up(plan), read, on_answer)
        try:
            self._compute(request.plan, engines, partial(self._on_draft, request))
        except ModelError as error:
            self._auto_job.give_up_drafts(error)
            self._reason_for_none = "fault"
            self._on_draft(request, None, ())
        else:
            self.draft_engines = engines

    def review(self) -> None:
        """Between the executor's steps, since it may load an engine in the place of another."""
        while self._failed:
            request = self._failed.pop()
            self._submit_exact_only(request.plan, "fault", request.on_answer)
        if self._unanswered or not self._held:
            return
        checks = self._auto_job.thresholds.select({row: one.decisions.comparisons for row, one in self._held.items()})
        # In the shard's order, which keeps common prefixes together.
        for draft, check in [(self._held.pop(row), checks[row]) for row in list(self._held) if row in checks]:
            self._compute(draft.request.plan, self._exact_engines, partial(self._on_exact, draft, check))
        if not checks:
            for draft in self._held.values():
                self._auto_job.count(is_close=False)
                draft.request.on_answer(draft.result, draft.outcomes, self._drafted())
            self._held.clear()
            self.unsettled.clear()

    def cancel(self) -> None:
        """A draft that has not been judged is no result."""
        for active in self._submitted:
            self._executor.cancel(active)
        self._held.clear()
        self._failed.clear()
        self.unsettled.clear()

    def _submit_exact_only(self, plan: Plan, reason: ExactReason, on_answer: OnAnswer) -> None:
        def on_done(answer: Result | RowError, outcomes: Sequence[Outcome]) -> None:
            on_answer(answer, outcomes, AutoCounts(exact_only=Counter([reason])))

        self._submitted.append(self._executor.submit(plan, self._exact_engines, on_done))

    def _compute(self, plan: Plan, engines: ModelEngines, on_done: OnDone) -> None:
        self._unanswered += 1
        self._submitted.append(self._executor.submit(plan, engines, on_done))

    def _on_draft(self, request: _Request, answer: Result | RowError | None, outcomes: Sequence[Outcome]) -> None:
        self._unanswered -= 1
        if isinstance(answer, Result) and _is_finite(decisions := request.read(answer, outcomes)):
            self._held[request.row.number] = _Draft(request, answer, outcomes, decisions)
            self.unsettled[request.row.number] = answer.prompt_tokens
        else:  # 16 bits overflow where 32 do not
            self._failed.append(request)

    def _on_exact(self, draft: _Draft, check: Check, answer: Result | RowError, outcomes: Sequence[Outcome]) -> None:
        self._unanswered -= 1
        del self.unsettled[draft.request.row.number]
        if isinstance(answer, RowError):
            draft.request.on_answer(answer, (), NO_AUTO_COUNTS)
            return
        first, exact = draft.decisions, draft.request.read(answer, outcomes)
        is_changed = has_changed(first.comparisons, exact.comparisons)
        self._auto_job.thresholds.measure(first.comparisons, exact.comparisons, check)
        if check != "sampled":
            self._auto_job.count(is_close=check == "close")
        if is_missed := is_changed and check == "audited":
            message = "%s: the audit found a changed decision at %s, so the threshold is widened"
            log.warning(message, self._job.id, draft.request.row.place)
        counts = replace(
            self._drafted(),
            sampled=int(check == "sampled"),
            close=int(check == "close"),
            audited=int(check == "audited"),
            corrected=int(is_changed),
            missed=int(is_missed),
            largest_drift=max(abs(one - other) for one, other in zip(first.values, exact.values, strict=True)),
            recomputed_tokens=sum(outcome.computed_tokens for outcome in outcomes),
        )
        # What the second pass shares saves none of the row's own tokens.
        again = [replace(outcome, shared_tokens=0) for outcome in outcomes]
        draft.request.on_answer(answer, [*draft.outcomes, *again], counts)

    def _drafted(self) -> AutoCounts:
        assert self.draft_engines is not None
        return AutoCounts(drafted=Counter([self.draft_engines.model.precision]))


def _is_finite(decisions: Decisions) -> bool:
    return all(math.isfinite(score) for comparison in decisions.comparisons for score in comparison.scores)
