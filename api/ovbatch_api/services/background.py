"""Threads that repeat a piece of the server's work, through any outage, until the server stops."""

import logging
import threading
from collections.abc import Callable

from ovbatch_core.errors import UnavailableError
from ovbatch_core.logs import OutageLog

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class PeriodicTask(threading.Thread):
    """`work` returns the seconds until its next round, or None for never. `wake_event` starts that round early."""

    def __init__(self, work: Callable[[], float | None], wake_event: threading.Event | None = None) -> None:
        # A daemon, since a task holds its work only under a lease, so a stop need not wait for a long round.
        super().__init__(daemon=True)
        self._work = work
        self._wake_event = wake_event or threading.Event()
        self._is_stopping = False
        self._outage = OutageLog(log)

    def run(self) -> None:
        while not self._is_stopping:
            self._wake_event.clear()
            pause = self._round()
            if not self._is_stopping:
                self._wake_event.wait(pause)

    def stop(self) -> None:
        self._is_stopping = True
        self._wake_event.set()

    def _round(self) -> float | None:
        try:
            pause = self._work()
        except UnavailableError as error:
            self._outage.failed(error)
        except Exception:
            log.exception("a background task of the server failed; trying again")
        else:
            self._outage.succeeded()
            return pause
        return _RETRY_SECONDS
