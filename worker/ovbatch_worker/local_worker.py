"""A worker without a broker: a supervisor in this process, and a runner in a child that it keeps alive."""

import subprocess
import sys
import time
from contextlib import suppress
from types import TracebackType

from ovbatch_core.backend import Backend
from ovbatch_core.errors import OvbatchError
from ovbatch_worker.assignment import Assignment
from ovbatch_worker.supervisor import TICK_SECONDS, Supervisor

_MAX_FAILED_STARTS = 5
# Python puts the working directory first on its path, where a user's queue.py would shadow the real one.
_START_RUNNER = """import sys
sys.path = list(filter(None, sys.path))
from ovbatch_worker.runner_process import main
main()"""


class LocalWorker:
    """Enter it, and call `tick` until there is reason to leave."""

    def __init__(self, backend: Backend, assignment: Assignment, *, grace_seconds: float) -> None:
        self.supervisor = Supervisor(backend, assignment)
        self._assignment = assignment
        self._grace_seconds = grace_seconds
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
            self._end_runner()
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
            self._end_runner()
            self.supervisor.sign_off()

    def _start_runner(self) -> None:
        self._runner = subprocess.Popen(
            [sys.executable, "-c", _START_RUNNER],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,  # the parent's may be carrying results
            start_new_session=True,  # Ctrl-C is for the parent alone
            bufsize=0,
        )
        assert self._runner.stdin is not None
        with suppress(BrokenPipeError):
            self._runner.stdin.write(self._assignment.model_dump_json().encode() + b"\n")

    def _end_runner(self) -> None:
        self._runner.kill()
        self._runner.communicate()
