"""How commands and the Python client reach jobs: through the database, or through a server."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from ovbatch_core.settings import Settings, read_settings

if TYPE_CHECKING:
    from ovbatch.connections.base import Connection, WorkerOptions


@contextmanager
def connect(settings: Settings | None = None, worker_options: "WorkerOptions | None" = None) -> Iterator["Connection"]:
    from ovbatch.connections.base import WorkerOptions  # not at the top, so that `preload` need not wait for it

    settings, worker_options = settings or read_settings(), worker_options or WorkerOptions()
    if settings.url:
        from ovbatch.connections.http import HttpConnection

        with closing(HttpConnection(settings.url, settings.api_key, worker_options)) as remote:
            yield remote
    else:
        from ovbatch.connections.database import DatabaseConnection
        from ovbatch_core.backend import Backend

        with Backend(settings) as backend, closing(DatabaseConnection(backend, worker_options)) as connection:
            yield connection
