"""The direct requests that wait in this server. One thread polls for all their answers with one query."""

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

# Polling takes processor time from the engines, so it slows down as the requests wait longer.
_SHARE_OF_WAIT = 0.03
_MIN_POLL_SECONDS = 0.005
_MAX_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class PendingRequest:
    """Cancelling `answer` withdraws the request, and the worker then drops it."""

    served: Served
    answer: Future[Result] = field(default_factory=Future)
    since: float = field(default_factory=time.monotonic)


class PendingRequests:
    def __init__(self, backend: Backend, served_models: Callable[[], ServedModels]) -> None:
        self._backend = backend
        self._served_models = served_models
        self._pending: dict[str, PendingRequest] = {}
        self._free_slots = threading.Semaphore(backend.settings.max_waiting_requests)
        self._renew_at = 0.0
        self.wake_event = threading.Event()

    def place(self, request: PendingRequest, url: str, body: Fields) -> str:
        """Returns the request's id."""
        backend, served = self._backend, request.served
        if not self._free_slots.acquire(blocking=False):
            limit = f"{backend.settings.max_waiting_requests:,} (OVBATCH_MAX_WAITING_REQUESTS)"
            message = f"the direct requests that wait are at this server's limit of {limit}; send fewer, or a batch"
            raise ApiError(429, "rate_limit_exceeded", message, headers={"retry-after": "1"})
        try:
            request_id = backend.direct_requests.add(served.model, served.precision, url, body)
        except BaseException:
            self._free_slots.release()
            raise
        self._pending[request_id] = request
        self.wake_event.set()
        if backend.broker:
            with suppress(UnavailableError):  # a busy worker finds the request without a message
                backend.broker.wake(served.model, served.precision)
        return request_id

    def poll(self) -> float | None:
        """Returns the seconds until the next poll, or None to wait for `wake_event`."""
        pending = self._pending.copy()
        if not pending:
            return None
        answers = self._backend.direct_requests.answers(pending)
        for request_id, request in pending.items():
            if request_id not in answers:
                _resolve(request, UnavailableError("the request expired while the server stalled; send it again"))
            elif answer := answers[request_id]:
                _resolve(request, answer)
        for request_id in [request_id for request_id, request in pending.items() if request.answer.done()]:
            self._backend.direct_requests.remove(request_id)
            del self._pending[request_id]
            self._free_slots.release()
        now = time.monotonic()
        if now >= self._renew_at:
            self._renew(pending)
        waited = now - max(request.since for request in pending.values())
        return min(max(waited * _SHARE_OF_WAIT, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)

    def _renew(self, pending: dict[str, PendingRequest]) -> None:
        self._backend.direct_requests.renew(pending)
        served_models = self._served_models()
        for request in pending.values():
            if not served_models.worker_count(request.served):
                _resolve(request, no_worker(request.served))
        self._renew_at = time.monotonic() + min(self._backend.settings.lease_seconds / 4, 2)


def no_worker(served: Served) -> ApiError:
    message = f"no worker serves {served.model} now; start one with `ovbatch worker`, or send a batch, which waits"
    return ApiError(503, "no_worker", message, headers=NO_RETRY)


def _resolve(request: PendingRequest, outcome: Result | Exception) -> None:
    with suppress(InvalidStateError):  # the caller has disconnected
        if isinstance(outcome, Exception):
            request.answer.set_exception(outcome)
        else:
            request.answer.set_result(outcome)
