"""The services of one server, as its routes reach them, and their background tasks."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Annotated

from fastapi import Depends, Request

from ovbatch_api.services.background import PeriodicTask
from ovbatch_api.services.batch_ingest import BatchIngester
from ovbatch_api.services.direct_requests import PendingRequests
from ovbatch_api.services.files import FileService
from ovbatch_api.services.job_list import JobList
from ovbatch_api.services.models import Alias, Served, ServedModels
from ovbatch_api.services.quota import Quota
from ovbatch_api.services.uploads import Uploads
from ovbatch_api.services.webhooks import WebhookSender
from ovbatch_core.backend import Backend
from ovbatch_core.domain.teams import OPERATOR
from ovbatch_core.jobs.cleanup import apply_retention
from ovbatch_core.jobs.service import JobService
from ovbatch_core.jobs.status import StatusCache
from ovbatch_core.scratch import remove_abandoned_folders

TEAM = "ovbatch.team"  # in a request's scope, once its key is checked
_INGEST_THREADS = 2  # so that a small batch need not wait behind a huge one
_STATUS_SECONDS = 0.5  # how old a polled batch's time left and its reason for waiting may be
_STOP_SECONDS = 1.0
_RETENTION_PAUSE_SECONDS = 60.0


class AppState:
    def __init__(self, backend: Backend, declared: Sequence[Served], aliases: Sequence[Alias]) -> None:
        self._reach_jobs_through(backend, Uploads(backend))
        self.ingester = BatchIngester(backend, self.uploads, self.served_models)
        self.pending_requests = PendingRequests(backend, self.served_models)
        self.started_at = int(time.time())
        self._webhooks = WebhookSender(backend) if backend.settings.webhook_url else None
        self._declared = declared
        self._aliases = aliases
        self._by_team = {OPERATOR: self}

    def seen_by(self, team: str) -> "AppState":
        """What a route gets. Its services know only that team's jobs and files, so no route has to check."""
        if team not in self._by_team:
            view, backend = copy(self), self.backend.seen_by(team)
            view._reach_jobs_through(backend, self.uploads.through(backend))
            self._by_team[team] = view
        return self._by_team[team]

    def served_models(self) -> ServedModels:
        return ServedModels(self._declared, self._aliases, self.jobs.workers())

    @contextmanager
    def running(self) -> Iterator[None]:
        remove_abandoned_folders()
        pending, ingester = self.pending_requests, self.ingester
        tasks = [PeriodicTask(pending.poll, pending.wake_event), PeriodicTask(self._clean_up)]
        tasks += [PeriodicTask(ingester.ingest_next, ingester.wake_event) for _ in range(_INGEST_THREADS)]
        if days := self.backend.settings.retention_days:
            tasks.append(PeriodicTask(lambda: self._remove_old(days * 86_400)))
        if self._webhooks:
            tasks.append(PeriodicTask(self._webhooks.send_due))
        for task in tasks:
            task.start()
        try:
            yield
        finally:
            for task in tasks:
                task.stop()
            for task in tasks:
                task.join(_STOP_SECONDS)

    def _reach_jobs_through(self, backend: Backend, uploads: Uploads) -> None:
        self.backend = backend
        self.uploads = uploads
        self.jobs = JobService(backend)
        self.job_list = JobList(self.jobs)
        self.status_cache = StatusCache(lambda job: self.jobs.describe([job])[0].model_dump_json(), _STATUS_SECONDS)
        self.files = FileService(backend, uploads)
        self.quota = Quota(backend)

    def _clean_up(self) -> float:
        self.uploads.clean_up()
        self.jobs.clean_up()
        self.ingester.cancel_overdue()
        return min(self.backend.settings.lease_seconds / 4, 2)

    def _remove_old(self, seconds: float) -> float:
        # Even with more to remove it pauses, so that others get SQLite's write lock.
        return 0.1 if apply_retention(self.backend, seconds) else min(seconds, _RETENTION_PAUSE_SECONDS)


async def _app_state(request: Request) -> AppState:
    state: AppState = request.app.state.ovbatch
    return state.seen_by(request.scope[TEAM])


State = Annotated[AppState, Depends(_app_state)]
