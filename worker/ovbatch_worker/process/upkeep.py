"""The supervisor's dealings with the database: it registers the worker, renews its leases and relays what it finds."""

import math
import time
from contextlib import suppress

from ovbatch_core.backend import Backend
from ovbatch_core.db.scheduling.heartbeat import Heartbeat
from ovbatch_core.domain.workers import Findings, Registration
from ovbatch_core.errors import OvbatchError
from ovbatch_core.jobs.service import JobService
from ovbatch_worker.process.config import WorkerConfig
from ovbatch_worker.process.host_lock import HostLock, dead_local_workers
from ovbatch_worker.shared_state import RunnerState

_CHECK_SECONDS = 0.25


def release_work(backend: Backend, worker_id: str) -> None:
    backend.shards.release_all(worker_id)
    backend.direct_requests.release(worker_id)


def deregister_dead_local_workers(backend: Backend) -> None:
    """Releases the work of each worker that died on this host, without waiting for its leases to expire."""
    for worker_id in dead_local_workers(backend.settings.home):
        release_work(backend, worker_id)
        backend.workers.register(worker_id, [])


class Upkeep:
    def __init__(self, backend: Backend, config: WorkerConfig, state: RunnerState) -> None:
        self._backend = backend
        self._config = config
        self._state = state
        self._host_lock = HostLock(config.settings.home, config.worker_id)
        versions = [model.version for model in config.models]
        self._heartbeat = Heartbeat(backend.database, config.settings.lease_seconds, config.worker_id, versions)
        self._registered: list[Registration] = []
        self._check_due_at = self._heartbeat_due_at = 0.0
        self._is_prompted = False
        self.has_due_loads = False

    def prompt(self) -> None:
        """Brings the next heartbeat forward. Any thread may call it."""
        self._is_prompted = True

    def run_if_due(self) -> None:
        if (now := time.monotonic()) < self._check_due_at:
            return
        deregister_dead_local_workers(self._backend)
        if (registrations := self._registrations()) != self._registered:
            self._backend.workers.register(self._config.worker_id, registrations)
            self._registered, self._is_prompted = registrations, True
        if self._is_prompted or now >= self._heartbeat_due_at:
            self._is_prompted, self._heartbeat_due_at = False, now
            self.send_heartbeat()
            self._heartbeat_due_at = now + self._config.settings.lease_seconds / 4
        self._check_due_at = now + _CHECK_SECONDS

    def send_heartbeat(self) -> Findings:
        """One round trip, unless it finds that a dead process has left something behind."""
        state, found = self._state, self._heartbeat.send(self._state.tokens_per_second)
        if not found.is_registered:
            self._registered = []
        if found.needs_clean_up:
            JobService(self._backend).clean_up()
        self.has_due_loads = found.has_due_loads
        state.request_notices += found.has_direct_requests
        state.top_priority = -math.inf if found.top_priority is None else found.top_priority
        state.job_notices += found.top_priority is not None
        state.lease_notices += not found.leases == found.running_leases == state.lease_count
        return found

    def sign_off(self) -> None:
        """Releases what the ended runner still holds. A fatal problem stays registered, for `ovbatch status`."""
        with suppress(OvbatchError):
            release_work(self._backend, self._config.worker_id)
            registrations = self._registrations() if self._state.has_given_up else []
            self._backend.workers.register(self._config.worker_id, registrations)
        self._host_lock.release()

    def _registrations(self) -> list[Registration]:
        config = self._config
        return [
            Registration(
                id=config.worker_id,
                model=model.name,
                precision=model.precision,
                fingerprint=model.prepared.fingerprint,
                device=config.device.name,
                job_id=self._state.job_id,
                problem=self._state.problem,
            )
            for model in config.models
        ]
