"""When the runner asks the database. While Redis works, it does so only when its supervisor says that it should."""

import math
import time

from ovbatch_worker.shared_state import RunnerState

POLL_SECONDS = 0.5
# How long a runner with room waits for a message, before it suspects that one was lost and asks the database once.
_MESSAGE_WAIT_SECONDS = 1.0


class Polling:
    def __init__(self, state: RunnerState, *, has_broker: bool) -> None:
        self._state = state
        # A cluster's idle workers would flood the database at the rate at which a single machine polls.
        self._request_seconds = POLL_SECONDS if has_broker else 0.0
        self._job_notices = self._lease_notices = self._request_notices = -1
        self._requests_due_at = self._leases_due_at = 0.0
        self._claim_due_at: float | None = None  # None until the runner has room again

    def take_job_notice(self) -> bool:
        """Whether the supervisor has found a waiting shard since the last call."""
        seen, self._job_notices = self._job_notices, self._state.job_notices
        if seen != self._job_notices and self._claim_due_at == math.inf:
            self.expect_work()
        return seen != self._job_notices

    def are_requests_due(self) -> bool:
        seen, self._request_notices, now = self._request_notices, self._state.request_notices, time.monotonic()
        if seen == self._request_notices and (self._state.has_messages or now < self._requests_due_at):
            return False
        self._requests_due_at = now + self._request_seconds
        return True

    def are_leases_due(self) -> bool:
        seen, self._lease_notices, now = self._lease_notices, self._state.lease_notices, time.monotonic()
        if seen == self._lease_notices and (self._state.has_messages or now < self._leases_due_at):
            return False
        self._leases_due_at = now + POLL_SECONDS
        return True

    def is_claim_due(self, *, wants_message: bool) -> bool:
        """For a runner that has room."""
        now = time.monotonic()
        if self._claim_due_at is None:
            self._claim_due_at = now + _MESSAGE_WAIT_SECONDS * wants_message
        if not wants_message:
            self._claim_due_at = min(self._claim_due_at, now + POLL_SECONDS)
        return now >= self._claim_due_at

    def claim_now(self) -> None:
        self._claim_due_at = 0.0

    def expect_work(self) -> None:
        self._claim_due_at = None

    def expect_no_work(self) -> None:
        self._claim_due_at = math.inf
