"""What one finished row adds to its job's sums, with the work that it took."""

from collections.abc import Sequence
from dataclasses import replace

from ovbatch_core.domain.counts import row_counts
from ovbatch_core.domain.jobs import JobCounts
from ovbatch_core.domain.requests import Request
from ovbatch_core.domain.results import Result
from ovbatch_worker.engines.tasks import Outcome


def tally_of(request: Request | None, result: Result, outcomes: Sequence[Outcome] = ()) -> JobCounts:
    """A row that was copied from another has no outcomes, since nothing was computed for it."""
    tally = row_counts(request, result)
    if result.error_code:
        return tally
    return replace(
        tally,
        computed_tokens=sum(outcome.computed_tokens for outcome in outcomes),
        estimated_tokens=sum(outcome.computed_tokens for outcome in outcomes if outcome.is_estimate),
        shared_tokens=sum(outcome.shared_tokens for outcome in outcomes),
    )
