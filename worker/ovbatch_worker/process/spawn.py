"""Starts runner processes. It imports nothing heavy, so that a command can start one before its own imports."""

import os
import subprocess
import sys
from contextlib import suppress

# Python puts the working directory first on its path, where a user's queue.py would shadow the real one.
# OpenVINO imports its converter if it can, which the runner never uses.
_START_RUNNER = """import sys
sys.path = list(filter(None, sys.path))
sys.modules["openvino.tools.ovc"] = None
from ovbatch_worker.runner.main import main
main()"""


def spawn_runner() -> subprocess.Popen[bytes]:
    """The runner waits for two messages: a `Preload` or an empty one, and then its `WorkerConfig`."""
    return subprocess.Popen(
        [sys.executable, "-c", _START_RUNNER],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,  # the parent's may be carrying results
        start_new_session=True,  # Ctrl-C is for the parent alone
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same, on Windows
        bufsize=0,
        env=os.environ | _environment(),
    )


def send_to_runner(runner: subprocess.Popen[bytes], message: str) -> None:
    assert runner.stdin is not None
    with suppress(OSError):  # the runner has died, which Windows reports as an invalid argument
        runner.stdin.write(message.encode() + b"\n")


def end_runner(runner: subprocess.Popen[bytes]) -> None:
    runner.kill()
    runner.communicate()


def _environment() -> dict[str, str]:
    """Asks glibc for huge pages, on which the model runs a few percent faster. The user's own setting wins."""
    return {"GLIBC_TUNABLES": ":".join(filter(None, ["glibc.malloc.hugetlb=1", os.environ.get("GLIBC_TUNABLES")]))}
