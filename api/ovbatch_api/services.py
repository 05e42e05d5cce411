"""The parts of one server, as its routes reach them, and the chores that keep them going."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated

from fastapi import Depends, Request

from ovbatch_api.bodies import Streams
from ovbatch_api.catalogue import Alias, Catalogue, Served
from ovbatch_api.chores import Chore
from ovbatch_api.polls import Polls
from ovbatch_api.switchboard import Switchboard
from ovbatch_api.uploads import Uploads, remove_stale_copies
from ovbatch_api.validation import Validator
from ovbatch_core.backend import Backend
from ovbatch_core.errors import NotFoundError
from ovbatch_core.jobs.service import JobService

_VALIDATORS = 2  # so that a small batch need not wait behind a huge one
_STOP_SECONDS = 1.0


class Services:
    def __init__(self, backend: Backend, declared: Sequence[Served], aliases: Sequence[Alias]) -> None:
        self.backend = backend
        self.jobs = JobService(backend)
        self.polls = Polls(self.jobs)
        self.uploads = Uploads(backend)
        self.streams = Streams()
        self.switchboard = Switchboard(backend, self.catalogue)
        self.started_at = int(time.time())
        self._declared = declared
        self._aliases = aliases
        self._validator_bells = [threading.Event() for _ in range(_VALIDATORS)]

    def catalogue(self) -> Catalogue:
        return Catalogue(self._declared, self._aliases, self.backend.workers.statuses())

    def wake_validators(self) -> None:
        for bell in self._validator_bells:
            bell.set()

    @contextmanager
    def running(self) -> Iterator[None]:
        remove_stale_copies()
        validator = Validator(self.backend, self.uploads, self.catalogue)
        chores = [Chore(self.switchboard.tend, self.switchboard.bell), Chore(self._tidy)]
        chores += [Chore(validator.validate_next, bell) for bell in self._validator_bells]
        for chore in chores:
            chore.start()
        try:
            yield
        finally:
            for chore in chores:
                chore.stop()
            for chore in chores:
                chore.join(_STOP_SECONDS)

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


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


Server = Annotated[Services, Depends(_services)]
