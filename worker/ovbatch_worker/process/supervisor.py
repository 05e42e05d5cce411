"""The supervisor: the runner's parent, which starts it, watches it, and stops it. A broker changes none of that."""

import logging
import signal
import subprocess
import time
from contextlib import suppress

from ovbatch_core.backend import Backend
from ovbatch_core.errors import ModelError, OvbatchError, UnavailableError
from ovbatch_core.logs import OutageLog
from ovbatch_worker.process.config import WorkerConfig
from ovbatch_worker.process.spawn import end_runner, send_to_runner, spawn_runner
from ovbatch_worker.process.upkeep import Upkeep, release_work
from ovbatch_worker.shared_state import CommitProgress, Phase, RunnerState

log = logging.getLogger(__name__)

TICK_SECONDS = 0.05
# How long a stopping runner has to end its step and commit its rows. Docker kills a container after 10 s.
GRACE_SECONDS = 7.0
_RETRY_SECONDS = 1.0
_STALL_WARNING_SECONDS = 30
_MAX_DEATHS_WHILE_LOADING = 5
_MAX_FAILED_STARTS = 5
_FAULT_CODES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGILL, -signal.SIGFPE, 0xC0000005}  # the last is Windows'


class Supervisor:
    """Enter it, then call `tick` until the worker should stop."""

    def __init__(
        self,
        backend: Backend,
        config: WorkerConfig,
        *,
        grace_seconds: float = GRACE_SECONDS,
        early_runner: subprocess.Popen[bytes] | None = None,
    ) -> None:
        self.state = RunnerState(config.state_file)
        self.state.job_id = config.job_id
        self.upkeep = Upkeep(backend, config, self.state)
        self._backend = backend
        self._config = config
        self._grace_seconds = grace_seconds
        self._early_runner = early_runner
        self._ticked_at = self._retry_at = time.monotonic()
        self._beats, self._stalled_seconds = 0, 0.0
        self._deaths_while_loading = self._failed_starts = 0
        self.outage = OutageLog(log)

    def __enter__(self) -> "Supervisor":
        self._start_runner()
        return self

    def __exit__(self, *_: object) -> None:
        self.state.request_stop()
        try:
            # Only finished rows are worth waiting for: a step that is cut short loses no result.
            with suppress(subprocess.TimeoutExpired):
                self._runner.wait(self._grace_seconds if self.progress.uncommitted_rows else 0)
        finally:
            end_runner(self._runner)
            self.upkeep.sign_off()
            self.state.detach()
            self.state.unmap()

    @property
    def progress(self) -> CommitProgress:
        return self.state.progress

    def switch_to(self, job_id: str) -> None:
        """Makes this the only job that it works on, with the model still loaded from the last one."""
        self.state.job_id = job_id

    def tick(self) -> None:
        """Takes TICK_SECONDS. It raises when this worker can never do its work."""
        if time.monotonic() >= self._retry_at:
            try:
                self._watch_runner()
                self.upkeep.run_if_due()
            except UnavailableError as error:
                self.outage.failed(error)
                self._retry_at = time.monotonic() + _RETRY_SECONDS
            else:
                self.outage.succeeded()
        if self.state.has_given_up:
            raise ModelError(self.state.problem)
        time.sleep(TICK_SECONDS)

    def _start_runner(self) -> None:
        if self._early_runner and self._early_runner.poll() is None:
            self._runner = self._early_runner
        else:
            self._runner = spawn_runner()
            send_to_runner(self._runner, "")
        send_to_runner(self._runner, self._config.model_dump_json())

    def _watch_runner(self) -> None:
        state, now = self.state, time.monotonic()
        # A long gap between ticks means that this process was frozen or asleep, and likely the runner with it.
        elapsed, self._ticked_at = min(now - self._ticked_at, 1.0), now
        if state.beats != self._beats or state.phase in (Phase.IDLE, Phase.LOADING):
            self._beats, self._stalled_seconds = state.beats, 0.0
        else:
            self._count_stall(elapsed)
        if self._runner.poll() is not None:
            self._replace_runner()
        elif self._stalled_seconds > self._config.settings.hang_seconds:
            log.warning("the engine has made no progress for %.0f s; stopping it", self._stalled_seconds)
            self._stalled_seconds = 0.0
            self._runner.kill()

    def _count_stall(self, elapsed: float) -> None:
        limit = self._config.settings.hang_seconds
        if self._stalled_seconds < _STALL_WARNING_SECONDS <= self._stalled_seconds + elapsed:
            log.warning("the engine has made no progress for %d s, and is stopped at %d", _STALL_WARNING_SECONDS, limit)
        self._stalled_seconds += elapsed

    def _replace_runner(self) -> None:
        if self.state.pid:
            self._failed_starts = 0
            self._handle_runner_death()
        else:
            self._failed_starts += 1
        if self._failed_starts > _MAX_FAILED_STARTS:
            raise OvbatchError(f"the engine process cannot start: it exits with {self._runner.returncode}")
        end_runner(self._runner)
        if not self.state.has_given_up:
            self._start_runner()

    def _handle_runner_death(self) -> None:
        state, worker_id = self.state, self._config.worker_id
        # An engine's step may go on, and crash, while the runner syncs.
        is_fault = state.phase == Phase.SYNCING and self._runner.returncode in _FAULT_CODES
        if (state.phase == Phase.COMPUTING or is_fault) and not state.is_stop_requested:
            had_requests = self._backend.direct_requests.release(worker_id, after_crash=True)
            self._backend.shards.release_after_crash(worker_id, state.running_shards, had_other_work=had_requests)
            log.warning("the engine died; its rows run again in smaller groups, to find any that is the cause")
        else:
            release_work(self._backend, worker_id)
        self._deaths_while_loading = self._deaths_while_loading + 1 if state.phase == Phase.LOADING else 0
        if self._deaths_while_loading == _MAX_DEATHS_WHILE_LOADING:
            state.give_up("the engine dies each time that it loads the model; memory may be short")
        state.detach()
