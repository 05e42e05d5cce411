"""The runner process's entry point."""

import ctypes
import os
import signal
import sys

from ovbatch_core.logs import start_logging
from ovbatch_worker.parent import exit_with_parent
from ovbatch_worker.process.config import Preload, WorkerConfig
from ovbatch_worker.runner.preload import Preloader

_PR_SET_PDEATHSIG = 1


def main() -> None:
    start_logging(is_service=False)
    preloader = Preloader(Preload.model_validate_json(preload)) if (preload := _next_message()) else None
    # Only now, so that the model compiles meanwhile.
    from ovbatch_core.storage.arrow_setup import keep_pandas_from_arrow
    from ovbatch_worker.runner.loop import Runner

    keep_pandas_from_arrow()
    config = WorkerConfig.model_validate_json(_next_message())
    start_logging(is_service=config.job_id is None)
    _die_with_parent()
    # A signal to the whole service reaches this process too; the supervisor then asks it to stop gracefully.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    Runner(config, preloader).run()
    # Everything is committed, and unloading the models would only keep the user waiting.
    os._exit(0)


def _next_message() -> bytes:
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        os._exit(0)  # it was started early, and its parent has died
    return line.strip()


def _die_with_parent() -> None:
    exit_with_parent()
    if sys.platform == "linux":
        # Its thread cannot run while an engine holds the GIL. The kernel's signal works even then.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
