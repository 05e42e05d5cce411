"""How every process logs: bare lines for a person who watches, and timed ones for a service's log."""

import logging


def start_logging(*, is_service: bool) -> None:
    line = "%(asctime)s %(message)s" if is_service else "%(message)s"
    logging.basicConfig(format=line, datefmt="%Y-%m-%dT%H:%M:%S%z", force=True)
    for package in ("ovbatch", "ovbatch_api", "ovbatch_core", "ovbatch_worker"):
        logging.getLogger(package).setLevel(logging.INFO)


class OutageLog:
    """Logs an outage once, however often the work is tried again, and anew when its reason changes."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self.reason: str | None = None

    def failed(self, error: Exception) -> None:
        if str(error) != self.reason:
            self._log.warning("%s; trying again", error)
        self.reason = str(error)

    def succeeded(self) -> None:
        self.reason = None
