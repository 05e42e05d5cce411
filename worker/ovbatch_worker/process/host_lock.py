"""Detects dead workers on this host: each holds a file lock, which the system releases when it dies."""

import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

_FOLDER = "workers"


def new_worker_id() -> str:
    return f"{_host()}-{os.getpid()}-{secrets.token_hex(2)}"


def is_on_this_host(worker_id: str) -> bool:
    return worker_id.rsplit("-", 2)[0] == _host()


def dead_local_workers(home: Path) -> Iterator[str]:
    """The ids of workers that died on this host. Each lock file is removed once the caller has handled its id."""
    # On a shared folder, another host's lock may not be visible from here.
    for path in (home / _FOLDER).glob("*.lock"):
        if is_on_this_host(path.stem):
            with suppress(Timeout, OSError):
                with FileLock(path, timeout=0):
                    yield path.stem
                path.unlink(missing_ok=True)  # Windows deletes no file that is open


class HostLock:
    """It only saves the wait for a lease to expire, so a home folder that cannot hold locks does no harm."""

    def __init__(self, home: Path, worker_id: str) -> None:
        self._path = home / _FOLDER / f"{worker_id}.lock"
        self._lock = FileLock(self._path, thread_local=False)
        with suppress(OSError):
            self._lock.acquire()

    def release(self) -> None:
        self._lock.release()
        with suppress(OSError):
            self._path.unlink()


def _host() -> str:
    return re.sub(r"[^\w.-]", "_", socket.gethostname())
