"""What a runner has learnt of a job's drafts, and whether drafting still pays."""

import logging

from ovbatch_core.domain.auto import ExactReason
from ovbatch_core.domain.jobs import Lease
from ovbatch_core.errors import ModelError
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.runner.auto.thresholds import SAMPLE_ROWS, Thresholds

log = logging.getLogger(__name__)

# The sample is computed twice, so a smaller job is faster in float32 alone.
MIN_JOB_ROWS = 2 * SAMPLE_ROWS
# A draft takes 0.5 to 0.65 of float32's time, so from about here on it saves nothing.
_MAX_CLOSE_SHARE = 0.4
_MIN_JUDGED_ROWS = 4 * SAMPLE_ROWS
# An engine that is built this often has been dropped for the exact one, and the two would go on taking turns.
_MAX_BUILDS = 3


class AutoJob:
    """Drift depends on the device and on the rows, so each runner measures it anew for each job."""

    def __init__(self, draft_engines: ModelEngines | None) -> None:
        self.draft_engines = draft_engines
        self.thresholds = Thresholds()
        self._judged = self._close = 0
        self._has_given_up = False
        self._earlier_builds = draft_engines.build_count if draft_engines else 0

    def count(self, *, is_close: bool) -> None:
        self._judged += 1
        self._close += is_close

    def give_up_drafts(self, error: ModelError) -> None:
        log.warning("--precision auto makes no drafts, and computes in float32: %s", error)
        self._has_given_up = True

    def reason_for_no_draft(self, lease: Lease) -> ExactReason | None:
        if self._has_given_up:
            return "fault"
        if self.draft_engines is None:
            return "no_faster_arithmetic"
        if lease.suspect:  # the crash may have been the draft's, and must not fail a row that float32 can compute
            return "fault"
        if lease.job.total < MIN_JOB_ROWS and not lease.job.has_unread_input:
            return "small_job"
        if self._judged >= _MIN_JUDGED_ROWS and self._close > _MAX_CLOSE_SHARE * self._judged:
            return "too_close"
        return "memory" if self.draft_engines.build_count - self._earlier_builds >= _MAX_BUILDS else None
