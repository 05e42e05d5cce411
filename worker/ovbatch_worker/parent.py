"""Ends a child process when its parent dies, however that dies. The parent holds the child's standard input open."""

import os
import sys
import threading
import time
from contextlib import suppress

_POLL_SECONDS = 0.2


def exit_with_parent() -> None:
    """Call it once the parent has nothing more to write."""
    threading.Thread(target=_exit_at_end_of_input, daemon=True).start()


def _exit_at_end_of_input() -> None:
    if sys.platform == "win32":
        import _winapi

        # A read that waits would block all other use of the pipe. NumPy's libraries inspect it as they load, and hang.
        with suppress(OSError):
            while True:
                _winapi.PeekNamedPipe(_winapi.GetStdHandle(_winapi.STD_INPUT_HANDLE))
                time.sleep(_POLL_SECONDS)
    else:
        os.read(sys.stdin.fileno(), 1)
    os._exit(1)
