"""The direct requests that wait in this server. One thread looks for all their answers with one query."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from ovbatch_api.errors import NO_RETRY, ApiError
from ovbatch_api.services.models import Served, ServedModels
from ovbatch_core.backend import Backend
from ovbatch_core.domain.results import Result
from ovbatch_core.domain.rows import Fields
from ovbatch_core.errors import UnavailableError

# Looking costs the engines processor time, so a call that has waited long is looked for less often.
_SHARE_OF_WAIT = 0.03
_QUICKEST_SECONDS = 0.005
_SLOWEST_SECONDS = 0.1


@dataclass(frozen=True)
class PendingRequest:
    """One caller's wait. Cancelling `answer` hangs up, and the worker then drops the work."""

    served: Served
    answer: Future[Result] = field(default_factory=Future)
    since: float = field(default_factory=time.monotonic)


class PendingRequests:
    def __init__(self, backend: Backend, served_models: Callable[[], ServedModels]) -> None:
        self._backend = backend
        self._served_models = served_models
        self._lines: dict[str, PendingRequest] = {}
        self._free_lines = threading.Semaphore(backend.settings.max_waiting_requests)
        self._renew_at = 0.0
        self.wake_event = threading.Event()

    def place(self, line: PendingRequest, url: str, body: Fields) -> str:
        """Returns the call's id."""
        backend, served = self._backend, line.served
        if not self._free_lines.acquire(blocking=False):
            limit = f"{backend.settings.max_waiting_requests:,} (OVBATCH_MAX_WAITING_REQUESTS)"
            message = f"the direct requests that wait are at this server's limit of {limit}; send fewer, or a batch"
            raise ApiError(429, "rate_limit_exceeded", message, headers={"retry-after": "1"})
        try:
            request_id = backend.direct_requests.place(served.model, served.precision, url, body)
        except BaseException:
            self._free_lines.release()
            raise
        self._lines[request_id] = line
        self.wake_event.set()
        if backend.broker:
            with suppress(UnavailableError):  # a busy worker finds the call without a message
                backend.broker.wake(served.model, served.precision)
        return request_id

    def tend(self) -> float | None:
        """One round. Returns the seconds until the next, or None to wait for the bell."""
        lines = self._lines.copy()
        if not lines:
            return None
        answers = self._backend.direct_requests.answers(lines)
        for request_id, line in lines.items():
            if request_id not in answers:
                _settle(line, UnavailableError("the request expired while the server stalled; send it again"))
            elif answer := answers[request_id]:
                _settle(line, answer)
        for request_id in [request_id for request_id, line in lines.items() if line.answer.done()]:
            self._backend.direct_requests.remove(request_id)
            del self._lines[request_id]
            self._free_lines.release()
        now = time.monotonic()
        if now >= self._renew_at:
            self._renew(lines)
        waited = now - max(line.since for line in lines.values())
        return min(max(waited * _SHARE_OF_WAIT, _QUICKEST_SECONDS), _SLOWEST_SECONDS)

    def _renew(self, lines: dict[str, PendingRequest]) -> None:
        self._backend.direct_requests.renew(lines)
        served_models = self._served_models()
        for line in lines.values():
            if not served_models.worker_count(line.served):
                _settle(line, no_worker(line.served))
        self._renew_at = time.monotonic() + min(self._backend.settings.lease_seconds / 4, 2)


def no_worker(served: Served) -> ApiError:
    message = f"no worker serves {served.model} now; start one with `ovbatch worker`, or send a batch, which waits"
    return ApiError(503, "no_worker", message, headers=NO_RETRY)


def _settle(line: PendingRequest, outcome: Result | Exception) -> None:
    with suppress(InvalidStateError):  # the caller has hung up
        if isinstance(outcome, Exception):
            line.answer.set_exception(outcome)
        else:
            line.answer.set_result(outcome)
