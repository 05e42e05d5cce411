"""The runner process's entry point."""

import ctypes
import os
import signal
import sys

from ovbatch_core.logs import start_logging
from ovbatch_worker.parent import exit_with_parent
from ovbatch_worker.process.config import WorkerConfig
from ovbatch_worker.runner.loop import Runner

_PR_SET_PDEATHSIG = 1


def main() -> None:
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return  # it was started early, and its parent died before sending the config
    config = WorkerConfig.model_validate_json(line)
    start_logging(is_service=config.job_id is None)
    _die_with_parent()
    # A signal to the whole service reaches this process too; the supervisor then asks it to stop gracefully.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    Runner(config).run()
    # Everything is committed, and unloading the models would only keep the user waiting.
    os._exit(0)


def _die_with_parent() -> None:
    exit_with_parent()
    if sys.platform == "linux":
        # Its thread cannot run while an engine holds the GIL. The kernel's signal works even then.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
