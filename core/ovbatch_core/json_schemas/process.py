"""The child process in which schemas are compiled and answers validated.

Both are native code that cannot be interrupted. A few lines of `$ref` or one pattern can keep it busy for years, or
overflow its stack, and then only the child is lost.
"""

import atexit
import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

CPU_SECONDS = 2  # for one call; enough to compile 5,000 optional properties
CLOCK_SECONDS = 15  # on Windows, which has no timer for processor time; more, so that a busy machine fails no row
_TOO_SLOW = "working with it takes more than {} s; simplify it"


class SchemaProcess:
    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def call(self, **arguments: str) -> dict[str, Any]:
        with self._lock:
            if self._child is None or self._child.poll() is not None:
                self._stop()
                self._child = self._start()
            child, line = self._child, b""
            assert child.stdin is not None
            assert child.stdout is not None
            try:
                with suppress(OSError):  # it has died, which Windows reports as an invalid argument
                    child.stdin.write(json.dumps(arguments).encode() + b"\n")
                    child.stdin.flush()
                line = child.stdout.readline()
                if line.startswith(b"Timeout"):  # from faulthandler
                    self._stop()
                    return {"error": _TOO_SLOW.format(CLOCK_SECONDS)}
                return json.loads(line) if line else {"error": _exit_reason(child.wait())}
            finally:
                # After an interrupt, its reply would be mistaken for the reply to the next call.
                if not line:
                    self._stop()

    def _start(self) -> subprocess.Popen[bytes]:
        # With -m, a file in the user's working directory could stand in for a library.
        program = f"import sys; sys.path[:] = {sys.path!r}; from {__package__}.service import serve; serve()"
        return subprocess.Popen(
            [sys.executable, "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the parent, which may still have answers to check
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same, on Windows
        )

    def _stop(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(OSError), child:
                child.kill()


def _exit_reason(status: int) -> str:
    if sys.platform != "win32" and status == -signal.SIGPROF:
        return _TOO_SLOW.format(CPU_SECONDS)
    return f"the process that checks it ended with the status {status}"
