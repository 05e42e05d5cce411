"""Beside a worker, loads the results of `submit --to-table`. It has a thread, since a load can take minutes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ovbatch_core.backend import Backend
from ovbatch_core.errors import UnavailableError

_PAUSE_SECONDS = 2.0


@contextmanager
def loading_tables(backend: Backend) -> Iterator[None]:
    """A load that is under way at the end is rolled back, and left to another worker."""
    finished = threading.Event()

    def load() -> None:
        pending, pause = None, _PAUSE_SECONDS
        while not finished.wait(pause):
            began = time.monotonic()
            with suppress(UnavailableError):
                if (claimed := backend.table_loads.claim()) or pending:
                    from ovbatch_core.writers.sql.pending import PendingLoads  # most workers never need it

                    pending = pending or PendingLoads(backend)
                    pending.advance(claimed)
            pause = min(max(time.monotonic() - began, _PAUSE_SECONDS), backend.settings.lease_seconds / 3)

    threading.Thread(target=load, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
