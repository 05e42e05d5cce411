"""Gets a job's results into a table while it runs: from this process for `run`, and by the workers for `submit`."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ovbatch_core.backend import Backend
from ovbatch_core.domain.jobs import TableDestination
from ovbatch_core.errors import NotFoundError, UnavailableError
from ovbatch_core.logs import OutageLog
from ovbatch_core.user_database import DatabaseUrl
from ovbatch_core.writers.sql.incremental import IncrementalLoad
from ovbatch_core.writers.sql.upsert import TableOutput

log = logging.getLogger(__name__)

_OUTAGE_PAUSE_SECONDS = 5.0


@contextmanager
def loading(
    backend: Backend, job_id: str, output: TableOutput, on_loaded: Callable[[], None]
) -> Iterator[Callable[[], None]]:
    load, finished = IncrementalLoad(backend, job_id, output), threading.Event()

    def keep_up() -> None:
        pause, outage = 0.0, OutageLog(log)
        while not finished.wait(pause):
            try:
                pause = load.catch_up()
            except NotFoundError:
                return
            except UnavailableError as error:
                outage.failed(error)
                pause = _OUTAGE_PAUSE_SECONDS
            else:
                outage.succeeded()

    def load_the_rest() -> None:
        finished.set()
        thread.join()
        load.finish(on_loaded)

    (thread := threading.Thread(target=keep_up, daemon=True)).start()
    try:
        yield load_the_rest
    finally:
        finished.set()


def for_workers(backend: Backend, table: TableDestination) -> TableDestination:
    """Checked from here, and with a URL that is fit to be stored."""
    TableOutput.of(table, backend.settings)
    if table.url is None or table.url == backend.settings.database_url:
        return replace(table, url=None)
    url = DatabaseUrl(table.url, "--to-url")
    if url.has_password:
        log.warning("The password of --to-url is not stored, so the workers need it in ~/.pgpass or PGPASSWORD.")
    return replace(table, url=f"sqlite:///{Path(url.database).absolute()}" if url.is_sqlite else url.without_password)
