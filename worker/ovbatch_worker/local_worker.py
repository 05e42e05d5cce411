"""A worker without a broker: a supervisor in this process, and a runner in a child that it keeps alive."""

import subprocess
import time
from contextlib import suppress
from types import TracebackType

from ovbatch_core.backend import Backend
from ovbatch_core.errors import OvbatchError
from ovbatch_worker.assignment import Assignment
from ovbatch_worker.launcher import Launcher, end_runner
from ovbatch_worker.supervisor import TICK_SECONDS, Supervisor

_MAX_FAILED_STARTS = 5


class LocalWorker:
    """Enter it, and call `tick` until there is reason to leave."""

    def __init__(
        self, backend: Backend, assignment: Assignment, *, grace_seconds: float, launcher: Launcher | None = None
    ) -> None:
        self.supervisor = Supervisor(backend, assignment)
        self._assignment = assignment
        self._grace_seconds = grace_seconds
        self._launcher = launcher or Launcher()
        self._failed_starts = 0

    def __enter__(self) -> "LocalWorker":
        self._start_runner()
        return self

    def turn_to(self, job_id: str) -> None:
        """Makes this the only job that it works on, with the model still loaded from the last one."""
        self.supervisor.pulse.job_id = job_id

    def tick(self) -> None:
        """Takes TICK_SECONDS."""
        shared = self.supervisor.pulse.shared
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
        shared = self.supervisor.pulse.shared
        shared.stop_wanted = True
        try:
            # Only finished rows are worth waiting for: a step that is cut short loses nothing that was kept.
            with suppress(subprocess.TimeoutExpired):
                self._runner.wait(self._grace_seconds if shared.unrecorded_rows else 0)
        finally:
            end_runner(self._runner)
            self.supervisor.sign_off()

    def _start_runner(self) -> None:
        self._runner = self._launcher.launch(self._assignment.model_dump_json())
