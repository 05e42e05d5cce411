"""How every process logs: bare lines for a person who watches, and timed ones for a service's log."""

import logging


def start_logging(*, is_service: bool) -> None:
    line = "%(asctime)s %(message)s" if is_service else "%(message)s"
    logging.basicConfig(format=line, datefmt="%Y-%m-%dT%H:%M:%S%z", force=True)
    for package in ("ovbatch", "ovbatch_api", "ovbatch_core", "ovbatch_worker"):
        logging.getLogger(package).setLevel(logging.INFO)
