"""The parts of one server, as its routes reach them, and the chores that keep them going."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated

from fastapi import Depends, Request

from ovbatch_api.parsing.json_body import Streams
from ovbatch_api.services.background import PeriodicTask
from ovbatch_api.services.batch_ingest import BatchIngester
from ovbatch_api.services.direct_requests import PendingRequests
from ovbatch_api.services.models import Alias, Served, ServedModels
from ovbatch_api.services.status_cache import StatusCache
from ovbatch_api.services.uploads import Uploads, remove_stale_copies
from ovbatch_core.backend import Backend
from ovbatch_core.errors import NotFoundError
from ovbatch_core.jobs.service import JobService

_INGEST_THREADS = 2  # so that a small batch need not wait behind a huge one
_STOP_SECONDS = 1.0


class AppState:
    def __init__(self, backend: Backend, declared: Sequence[Served], aliases: Sequence[Alias]) -> None:
        self.backend = backend
        self.jobs = JobService(backend)
        self.status_cache = StatusCache(self.jobs)
        self.uploads = Uploads(backend)
        self.streams = Streams()
        self.pending_requests = PendingRequests(backend, self.served_models)
        self.started_at = int(time.time())
        self._declared = declared
        self._aliases = aliases
        self._ingest_events = [threading.Event() for _ in range(_INGEST_THREADS)]

    def served_models(self) -> ServedModels:
        return ServedModels(self._declared, self._aliases, self.backend.workers.statuses())

    def wake_ingesters(self) -> None:
        for wake_event in self._ingest_events:
            wake_event.set()

    @contextmanager
    def running(self) -> Iterator[None]:
        remove_stale_copies()
        validator = BatchIngester(self.backend, self.uploads, self.served_models)
        tasks = [PeriodicTask(self.pending_requests.tend, self.pending_requests.wake_event), PeriodicTask(self._tidy)]
        tasks += [PeriodicTask(validator.ingest_next, wake_event) for wake_event in self._ingest_events]
        for task in tasks:
            task.start()
        try:
            yield
        finally:
            for task in tasks:
                task.stop()
            for task in tasks:
                task.join(_STOP_SECONDS)

    def _tidy(self) -> float:
        backend = self.backend
        self.uploads.tidy()
        # Workers do these as well, but there may be none.
        backend.shards.release_expired()
        backend.jobs.fail_abandoned_intakes()
        backend.direct_requests.sweep()
        for job_id in backend.batch_requests.overdue() if backend.settings.expire_batches else ():
            with suppress(NotFoundError):
                backend.jobs.cancel(job_id)
        return min(backend.settings.lease_seconds / 4, 2)


async def _services(request: Request) -> AppState:
    services: AppState = request.app.state.services
    return services


State = Annotated[AppState, Depends(_services)]
