"""The supervisor: in the runner's parent, it keeps a runner alive and renews its leases while it makes progress."""

import logging
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from ovbatch_core.backend import Backend
from ovbatch_core.domain.workers import Registration
from ovbatch_core.errors import ModelError, OvbatchError, UnavailableError
from ovbatch_core.jobs.service import JobService
from ovbatch_worker.process.config import WorkerConfig
from ovbatch_worker.process.host_lock import HostLock, dead_local_workers
from ovbatch_worker.process.spawn import end_runner, send_config, spawn_runner
from ovbatch_worker.shared_state import Phase, Progress, RunnerState

log = logging.getLogger(__name__)

TICK_SECONDS = 0.05
# How long a stopping runner has to end its step and commit its rows. Docker kills a container after 10 s.
GRACE_SECONDS = 7.0
_SYNC_SECONDS = 0.25
_STALL_WARNING_SECONDS = 30
_MAX_DEATHS_WHILE_LOADING = 5
_MAX_FAILED_STARTS = 5


def send_heartbeat(backend: Backend, worker_id: str, registrations: Sequence[Registration]) -> None:
    """Renews the worker's leases. It also runs the periodic clean-up, so that no separate service is needed."""
    backend.shards.renew(worker_id)
    backend.workers.register(worker_id, registrations)
    JobService(backend).clean_up()


def deregister_dead_local_workers(backend: Backend) -> None:
    """Releases the work of each worker that died on this host, without waiting for its leases to expire."""
    for worker_id in dead_local_workers(backend.settings.home):
        _release(backend, worker_id)
        backend.workers.register(worker_id, [])


class Supervisor:
    def __init__(self, backend: Backend, config: WorkerConfig) -> None:
        self.state = RunnerState(config.state_file)
        self.state.job_id = config.job_id
        self._backend = backend
        self._config = config
        self._host_lock = HostLock(config.settings.home, config.worker_id)
        self._ticked_at = time.monotonic()
        self._sync_due_at = self._heartbeat_due_at = 0.0
        self._announced: list[Registration] = []
        self._beats, self._stalled_seconds = 0, 0.0
        self._deaths_while_loading = 0
        self._outage: str | None = None

    def tick(self) -> None:
        """Call it every TICK_SECONDS. It raises when this worker can never do its work."""
        try:
            self._watch_runner()
            self._sync_with_database()
        except UnavailableError as error:
            if str(error) != self._outage:
                log.warning("%s; trying again", error)
            self._outage = str(error)
            self._sync_due_at = time.monotonic() + 1
        if self.state.has_given_up:
            raise ModelError(self.state.problem)

    def kill_runner(self) -> None:
        if runner := _living_process(self.state.pid):
            with suppress(psutil.NoSuchProcess):
                runner.kill()

    def deregister(self) -> None:
        """Releases what the ended runner still holds. A fatal problem stays registered, for `ovbatch status`."""
        with suppress(OvbatchError):
            _release(self._backend, self._config.worker_id)
            registrations = self._registrations() if self.state.has_given_up else []
            self._backend.workers.register(self._config.worker_id, registrations)
        self._host_lock.release()

    def _watch_runner(self) -> None:
        state, now = self.state, time.monotonic()
        # A long gap between ticks means that this process was frozen or asleep, and likely the runner with it.
        elapsed, self._ticked_at = min(now - self._ticked_at, 1.0), now
        if state.beats != self._beats or state.phase in (Phase.IDLE, Phase.LOADING):
            self._beats, self._stalled_seconds = state.beats, 0.0
        else:
            self._count_stall(elapsed)
        if not state.pid:
            return
        if _living_process(state.pid) is None:
            self._handle_runner_death()
        elif self._stalled_seconds > self._config.settings.hang_seconds:
            log.warning("the engine has made no progress for %.0f s; stopping it", self._stalled_seconds)
            self._stalled_seconds = 0.0
            self.kill_runner()

    def _count_stall(self, elapsed: float) -> None:
        limit = self._config.settings.hang_seconds
        if self._stalled_seconds < _STALL_WARNING_SECONDS <= self._stalled_seconds + elapsed:
            log.warning("the engine has made no progress for %d s, and is stopped at %d", _STALL_WARNING_SECONDS, limit)
        self._stalled_seconds += elapsed

    def _handle_runner_death(self) -> None:
        state, worker_id = self.state, self._config.worker_id
        if state.phase == Phase.COMPUTING and not state.is_stop_requested:
            had_requests = self._backend.direct_requests.release(worker_id, after_crash=True)
            self._backend.shards.release_after_crash(worker_id, had_other_work=had_requests)
            log.warning("the engine died; its rows run again in smaller groups, to find any that is the cause")
        else:
            _release(self._backend, worker_id)
        self._deaths_while_loading = self._deaths_while_loading + 1 if state.phase == Phase.LOADING else 0
        if self._deaths_while_loading == _MAX_DEATHS_WHILE_LOADING:
            state.give_up("the engine dies each time that it loads the model; memory may be short")
        state.detach()

    def _sync_with_database(self) -> None:
        backend, now = self._backend, time.monotonic()
        if now < self._sync_due_at:
            return
        deregister_dead_local_workers(backend)
        registrations = self._registrations()
        if now >= self._heartbeat_due_at or registrations != self._announced:
            send_heartbeat(backend, self._config.worker_id, registrations)
            self._announced, self._outage = registrations, None
            self._heartbeat_due_at = now + self._config.settings.lease_seconds / 4
        self._sync_due_at = now + _SYNC_SECONDS

    def _registrations(self) -> list[Registration]:
        config = self._config
        return [
            Registration(
                id=config.worker_id,
                model=model.name,
                precision=model.prepared.precision,
                fingerprint=model.prepared.fingerprint,
                device=config.device.name,
                job_id=self.state.job_id,
                problem=self.state.problem,
            )
            for model in config.models
        ]


class LocalWorker:
    """A worker with no broker: it starts its own runner, and another when that dies. Enter it, then call `tick`."""

    def __init__(
        self,
        backend: Backend,
        config: WorkerConfig,
        *,
        grace_seconds: float = GRACE_SECONDS,
        early_runner: subprocess.Popen[bytes] | None = None,
    ) -> None:
        self._supervisor = Supervisor(backend, config)
        self._state = self._supervisor.state
        self._config = config
        self._grace_seconds = grace_seconds
        self._early_runner = early_runner
        self._failed_starts = 0

    def __enter__(self) -> "LocalWorker":
        self._start_runner()
        return self

    def __exit__(self, *_: object) -> None:
        self._state.request_stop()
        try:
            # Only finished rows are worth waiting for: a step that is cut short loses no result.
            with suppress(subprocess.TimeoutExpired):
                self._runner.wait(self._grace_seconds if self.progress.uncommitted_rows else 0)
        finally:
            end_runner(self._runner)
            self._supervisor.deregister()

    @property
    def progress(self) -> Progress:
        return self._state.progress

    def switch_to(self, job_id: str) -> None:
        """Makes this the only job that it works on, with the model still loaded from the last one."""
        self._state.job_id = job_id

    def tick(self) -> None:
        """Takes TICK_SECONDS."""
        if self._state.pid:
            self._failed_starts = 0
        elif self._runner.poll() is not None:
            self._failed_starts += 1
            if self._failed_starts > _MAX_FAILED_STARTS:
                raise OvbatchError(f"the engine process cannot start: it exits with {self._runner.returncode}")
            end_runner(self._runner)
            self._start_runner()
        self._supervisor.tick()
        time.sleep(TICK_SECONDS)

    def _start_runner(self) -> None:
        early = self._early_runner
        self._runner = early if early and early.poll() is None else spawn_runner()
        send_config(self._runner, self._config.model_dump_json())


def _release(backend: Backend, worker_id: str) -> None:
    backend.shards.release_all(worker_id)
    backend.direct_requests.release(worker_id)


def _living_process(pid: int) -> psutil.Process | None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if pid and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None
