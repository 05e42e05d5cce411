"""A worker from start to stop: it prepares its models, then serves them, through Celery where there is a broker."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from threading import Event

from ovbatch_core.backend import Backend
from ovbatch_core.constants import Precision
from ovbatch_core.domain.workers import Registration
from ovbatch_core.errors import ModelError, UnavailableError, UsageError
from ovbatch_worker.engines.device import Device
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.process.config import ServedModel, WorkerConfig, worker_config
from ovbatch_worker.process.host_lock import new_worker_id
from ovbatch_worker.process.supervisor import LocalWorker
from ovbatch_worker.process.table_loads import loading_tables

log = logging.getLogger(__name__)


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
    cache = backend.settings.model_cache
    for name, source, precision in models:
        if (name, precision) in served:
            raise UsageError(f"--model names {name} twice")
        try:
            model = prepare(source, cache, precision=precision, base=base, trust_remote_code=trust_remote_code)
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
        served[name, precision] = ServedModel(name, model)
    return worker_config(backend.settings, list(served.values()), device)


def serve(backend: Backend, config: WorkerConfig) -> None:
    """Until SIGTERM or SIGINT, after which it commits its finished rows and releases the rest."""
    names = ", ".join(f"{model.name} ({model.prepared.precision})" for model in config.models)
    log.info("Worker %s serves %s on %s.", config.worker_id, names, config.device.name)
    broker = backend.broker.location if backend.broker else "none"
    log.info("Database: %s. Storage: %s. Broker: %s.", backend.database.location, backend.storage.location, broker)
    if backend.broker:
        from ovbatch_worker.process.consumer import serve_with_celery

        with loading_tables(backend):
            serve_with_celery(backend, backend.broker, config)
    else:
        with suppress(KeyboardInterrupt), loading_tables(backend), LocalWorker(backend, config) as worker:
            while True:
                worker.tick()
    log.info("Worker %s has stopped.", config.worker_id)


@contextmanager
def serve_in_background(backend: Backend, config: WorkerConfig, on_exit: Callable[[], None]) -> Iterator[None]:
    """Supervises a worker with no broker from a thread. An error that ends it early is raised on leaving."""
    finished = Event()

    def supervise() -> None:
        while not finished.is_set():
            worker.tick()

    with ThreadPoolExecutor(1) as thread, loading_tables(backend), LocalWorker(backend, config) as worker:
        worker.tick()  # it registers the worker, so that the first request finds it
        supervision = thread.submit(supervise)
        supervision.add_done_callback(lambda _: on_exit())
        try:
            yield
        finally:
            finished.set()
            supervision.result()
