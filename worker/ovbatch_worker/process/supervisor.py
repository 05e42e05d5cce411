"""The supervisor: in the runner's parent, it keeps a runner alive and renews its leases while it makes progress."""

import logging
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType

import psutil

from ovbatch_core.backend import Backend
from ovbatch_core.domain.workers import Registration
from ovbatch_core.errors import ModelError, OvbatchError, UnavailableError
from ovbatch_worker.process.config import WorkerConfig
from ovbatch_worker.process.host_lock import HostLock, dead_neighbours
from ovbatch_worker.process.spawn import Spawner, end_runner
from ovbatch_worker.shared_state import Phase, RunnerState

log = logging.getLogger(__name__)

TICK_SECONDS = 0.05
# What a stopping runner gets to end its step and record its rows. Docker kills a container after 10 s.
GRACE_SECONDS = 7.0
_LOOK_SECONDS = 0.25
_NOTABLE_STALL_SECONDS = 30
_MAX_DEATHS_WHILE_LOADING = 5


def send_heartbeat(backend: Backend, worker_id: str, registrations: Sequence[Registration]) -> None:
    """A worker's sign of life. Each also does the cluster's chores, so no further service is needed for them."""
    backend.shards.renew(worker_id)
    backend.workers.announce(worker_id, registrations)
    backend.shards.release_expired()
    backend.direct_requests.sweep()
    backend.jobs.fail_abandoned_intakes()
    backend.workers.forget_the_dead()


def sign_off_dead_neighbours(backend: Backend) -> None:
    """Frees the work of each worker that died on this host, without waiting for its lease to end."""
    for worker_id in dead_neighbours(backend.settings.home):
        _release(backend, worker_id)
        backend.workers.announce(worker_id, [])


class Supervisor:
    def __init__(self, backend: Backend, config: WorkerConfig) -> None:
        self.state = RunnerState(config.state_file)
        self.state.job_id = config.job_id
        self._backend = backend
        self._config = config
        self._host_lock = HostLock(config.settings.home, config.worker_id)
        self._ticked_at = time.monotonic()
        self._look_due_at = self._heartbeat_due_at = 0.0
        self._announced: list[Registration] = []
        self._beats, self._stalled_seconds = 0, 0.0
        self._deaths_while_loading = 0
        self._outage: str | None = None

    def tick(self) -> None:
        """Call it every TICK_SECONDS. It raises when this worker can never do its work."""
        try:
            self._watch_runner()
            self._report()
        except UnavailableError as error:
            if str(error) != self._outage:
                log.warning("%s; trying again", error)
            self._outage = str(error)
            self._look_due_at = time.monotonic() + 1
        if self.state.shared.has_given_up:
            raise ModelError(self.state.problem)

    def kill_runner(self) -> None:
        if runner := _living_process(self.state.shared.pid):
            with suppress(psutil.NoSuchProcess):
                runner.kill()

    def sign_off(self) -> None:
        """Hands back what the runner, which has ended, still holds. A problem stays on record, for `status`."""
        with suppress(OvbatchError):
            _release(self._backend, self._config.worker_id)
            registrations = self._registrations() if self.state.shared.has_given_up else []
            self._backend.workers.announce(self._config.worker_id, registrations)
        self._host_lock.end()

    def _watch_runner(self) -> None:
        shared, now = self.state.shared, time.monotonic()
        # A long gap between ticks means that this process was frozen or asleep, and likely the runner with it.
        elapsed, self._ticked_at = min(now - self._ticked_at, 1.0), now
        if shared.beats != self._beats or shared.phase in (Phase.IDLE, Phase.LOADING):
            self._beats, self._stalled_seconds = shared.beats, 0.0
        else:
            self._count_stall(elapsed)
        if not shared.pid:
            return
        if _living_process(shared.pid) is None:
            self._after_death()
        elif self._stalled_seconds > self._config.settings.hang_seconds:
            log.warning("the engine has made no progress for %.0f s; stopping it", self._stalled_seconds)
            self._stalled_seconds = 0.0
            self.kill_runner()

    def _count_stall(self, elapsed: float) -> None:
        limit = self._config.settings.hang_seconds
        if self._stalled_seconds < _NOTABLE_STALL_SECONDS <= self._stalled_seconds + elapsed:
            log.warning("the engine has made no progress for %d s, and is stopped at %d", _NOTABLE_STALL_SECONDS, limit)
        self._stalled_seconds += elapsed

    def _after_death(self) -> None:
        shared, worker_id = self.state.shared, self._config.worker_id
        if shared.phase == Phase.COMPUTING and not shared.stop_wanted:
            had_requests = self._backend.direct_requests.release(worker_id, after_crash=True)
            self._backend.shards.release_after_crash(worker_id, had_other_work=had_requests)
            log.warning("the engine died; its rows run again in smaller groups, to find any that is the cause")
        else:
            _release(self._backend, worker_id)
        self._deaths_while_loading = self._deaths_while_loading + 1 if shared.phase == Phase.LOADING else 0
        if self._deaths_while_loading == _MAX_DEATHS_WHILE_LOADING:
            self.state.problem = "the engine dies each time that it loads the model; memory may be short"
            shared.has_given_up = True
        shared.phase, shared.unrecorded_rows, shared.unrecorded_tokens = Phase.IDLE, 0, 0
        shared.pid = 0

    def _report(self) -> None:
        backend, now = self._backend, time.monotonic()
        if now < self._look_due_at:
            return
        sign_off_dead_neighbours(backend)
        registrations = self._registrations()
        if now >= self._heartbeat_due_at or registrations != self._announced:
            send_heartbeat(backend, self._config.worker_id, registrations)
            self._announced, self._outage = registrations, None
            self._heartbeat_due_at = now + self._config.settings.lease_seconds / 4
        self._look_due_at = now + _LOOK_SECONDS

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


def _release(backend: Backend, worker_id: str) -> None:
    backend.shards.release_all(worker_id)
    backend.direct_requests.release(worker_id)


def _living_process(pid: int) -> psutil.Process | None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if pid and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


_MAX_FAILED_STARTS = 5


class LocalWorker:
    """Enter it, and call `tick` until there is reason to leave."""

    def __init__(
        self, backend: Backend, config: WorkerConfig, *, grace_seconds: float, spawner: Spawner | None = None
    ) -> None:
        self.supervisor = Supervisor(backend, config)
        self._config = config
        self._grace_seconds = grace_seconds
        self._spawner = spawner or Spawner()
        self._failed_starts = 0

    def __enter__(self) -> "LocalWorker":
        self._start_runner()
        return self

    def turn_to(self, job_id: str) -> None:
        """Makes this the only job that it works on, with the model still loaded from the last one."""
        self.supervisor.state.job_id = job_id

    def tick(self) -> None:
        """Takes TICK_SECONDS."""
        shared = self.supervisor.state.shared
        if shared.pid:
            self._failed_starts = 0
        elif self._runner.poll() is not None:
            self._failed_starts += 1
            if self._failed_starts > _MAX_FAILED_STARTS:
                raise OvbatchError(f"the engine process cannot start: it exits with {self._runner.returncode}")
            end_runner(self._runner)
            self._start_runner()
        self.supervisor.tick()
        time.sleep(TICK_SECONDS)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        shared = self.supervisor.state.shared
        shared.stop_wanted = True
        try:
            # Only finished rows are worth waiting for: a step that is cut short loses nothing that was kept.
            with suppress(subprocess.TimeoutExpired):
                self._runner.wait(self._grace_seconds if shared.unrecorded_rows else 0)
        finally:
            end_runner(self._runner)
            self.supervisor.sign_off()

    def _start_runner(self) -> None:
        self._runner = self._spawner.launch(self._config.model_dump_json())
