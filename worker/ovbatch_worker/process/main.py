"""A worker from start to stop: it prepares its models, then serves them, through Celery where there is a broker."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Event

from ovbatch_core.backend import Backend
from ovbatch_core.constants import Precision
from ovbatch_core.domain.workers import Registration
from ovbatch_core.errors import ModelError, UnavailableError, UsageError
from ovbatch_worker.engines.device import Device
from ovbatch_worker.process.config import ServedModel, WorkerConfig, worker_config
from ovbatch_worker.process.host_lock import new_worker_id
from ovbatch_worker.process.models import prepare_served
from ovbatch_worker.process.supervisor import Supervisor
from ovbatch_worker.process.table_loads import TableLoader
from ovbatch_worker.shared_state import Phase

log = logging.getLogger(__name__)

_HEALTH_SECONDS = 1.0


def prepare_worker(
    backend: Backend,
    models: Sequence[tuple[str, str, Precision]],
    device: Device,
    *,
    base: str | None = None,
    trust_remote_code: bool = False,
) -> AbstractContextManager[WorkerConfig]:
    """Each of `models` is the name that jobs use, a Hugging Face id or a folder, and a precision."""
    served: dict[tuple[str, str], ServedModel] = {}
    for name, source, precision in models:
        if (name, precision) in served:
            raise UsageError(f"--model names {name} twice")
        try:
            served[name, precision] = prepare_served(
                name, source, precision, backend.settings, device, base=base, trust_remote_code=trust_remote_code
            )
        except ModelError as error:
            # The failure is registered, so that the jobs that wait for this model can say why.
            failed = Registration(
                id=new_worker_id(),
                model=name,
                precision=precision,
                fingerprint=None,
                device=device.name,
                problem=str(error),
            )
            with suppress(UnavailableError):
                backend.workers.register(failed.id, [failed])
            raise
    return worker_config(backend.settings, list(served.values()), device)


def serve(
    backend: Backend, config: WorkerConfig, *, idle_seconds: float | None = None, health_file: Path | None = None
) -> None:
    """Until SIGTERM or SIGINT, or `idle_seconds` with no work. Then it commits its finished rows."""
    names = ", ".join(f"{model.name} ({model.precision})" for model in config.models)
    log.info("Worker %s serves %s on %s.", config.worker_id, names, config.device.name)
    broker = backend.broker.location if backend.broker else "none"
    log.info("Database: %s. Storage: %s. Broker: %s.", backend.database.location, backend.storage.location, broker)
    supervisor, consumer = Supervisor(backend, config), None
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        loader = stack.enter_context(TableLoader(backend, supervisor.upkeep))
        if backend.broker:
            from ovbatch_worker.process.consumer import Consumer  # one machine needs no Celery

            consumer = stack.enter_context(Consumer(backend, backend.broker, config, supervisor))
        stack.enter_context(supervisor)  # it ends first, since a task lasts until its shards are committed
        idleness, touch_at = _Idleness(supervisor, loader, math.inf if idle_seconds is None else idle_seconds), 0.0
        while not (consumer and consumer.has_ended()) and not idleness.has_lasted():
            supervisor.tick()
            if consumer:
                consumer.tick()
            if health_file and time.monotonic() >= touch_at:
                _touch(health_file)
                touch_at = time.monotonic() + _HEALTH_SECONDS
    log.info("Worker %s has stopped.", config.worker_id)


class _Idleness:
    def __init__(self, supervisor: Supervisor, loader: TableLoader, seconds: float) -> None:
        self._supervisor, self._loader, self._seconds = supervisor, loader, seconds
        self._busy_rounds, self._busy_at = 0, time.monotonic()

    def has_lasted(self) -> bool:
        """An outage is not idleness, and the database has the last word on whether work waits."""
        supervisor, state, now = self._supervisor, self._supervisor.state, time.monotonic()
        seen, self._busy_rounds = self._busy_rounds, state.busy_rounds
        is_at_work = seen != self._busy_rounds or state.lease_count or state.phase is Phase.LOADING
        if is_at_work or self._loader.is_busy or supervisor.outage.reason or not state.pid:
            self._busy_at = now
        if now - self._busy_at <= self._seconds:
            return False
        self._busy_at = now
        with suppress(UnavailableError):
            found = supervisor.upkeep.send_heartbeat()
            if found.top_priority is None and not (found.leases or found.has_direct_requests or found.has_due_loads):
                log.info("There has been no work for %g s.", self._seconds)
                return True
        return False


def _touch(health_file: Path) -> None:
    try:
        health_file.touch()
    except OSError as error:
        raise UsageError(f"cannot write --health-file {health_file}: {error.strerror}") from None


@contextmanager
def serve_in_background(backend: Backend, config: WorkerConfig, on_exit: Callable[[], None]) -> Iterator[None]:
    """Supervises a worker with no broker from a thread. An error that ends it early is raised on leaving."""
    finished = Event()

    def supervise() -> None:
        while not finished.is_set():
            worker.tick()

    with ThreadPoolExecutor(1) as thread, Supervisor(backend, config) as worker, TableLoader(backend, worker.upkeep):
        worker.tick()  # it registers the worker, so that the first request finds it
        supervision = thread.submit(supervise)
        supervision.add_done_callback(lambda _: on_exit())
        try:
            yield
        finally:
            finished.set()
            supervision.result()
