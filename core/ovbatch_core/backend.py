"""The database and the storage that the settings name, opened together."""

from types import TracebackType

from ovbatch_core.broker import Broker
from ovbatch_core.errors import UsageError
from ovbatch_core.settings import Settings
from ovbatch_core.storage import Storage
from ovbatch_core.store.calls import Calls
from ovbatch_core.store.database import Database
from ovbatch_core.store.files import Files
from ovbatch_core.store.jobs import Jobs
from ovbatch_core.store.pace import Pace
from ovbatch_core.store.schema import require_current_schema
from ovbatch_core.store.shards import Shards
from ovbatch_core.store.tickets import Tickets
from ovbatch_core.store.workers import Workers


def open_database(settings: Settings) -> Database:
    if settings.database_url:
        return Database(settings.database_url)
    try:
        settings.home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot create {settings.home}: {error.strerror}; set OVBATCH_HOME") from None
    return Database.in_file(settings.home / "ovbatch.db")


class Backend:
    """Where the jobs live. The same object serves one laptop and a cluster."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.storage = Storage(settings.storage_url or str(settings.home / "storage"))
        self.broker = Broker(settings.broker_url) if settings.broker_url else None
        self.database = open_database(settings)
        try:
            require_current_schema(self.database)
        except BaseException:
            self.database.close()
            raise
        self.jobs = Jobs(self.database, settings.lease_seconds)
        self.shards = Shards(self.database, settings.lease_seconds)
        self.calls = Calls(self.database, settings.lease_seconds)
        self.workers = Workers(self.database, settings.lease_seconds)
        self.tickets = Tickets(self.database, settings.lease_seconds)
        self.files = Files(self.database, settings.lease_seconds)
        self.pace = Pace(self.database)

    def __enter__(self) -> "Backend":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.database.close()
        if self.broker:
            self.broker.close()
