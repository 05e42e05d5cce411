"""A worker from start to stop: it prepares its models, then serves them, through Celery where there is a broker."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ovbatch_core.backend import Backend
from ovbatch_core.constants import Precision
from ovbatch_core.domain.workers import Registration
from ovbatch_core.errors import ModelError, UnavailableError, UsageError
from ovbatch_worker.engines.device import Device
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.process.config import ServedModel, WorkerConfig
from ovbatch_worker.process.host_lock import new_worker_id
from ovbatch_worker.process.supervisor import GRACE_SECONDS, LocalWorker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelChoice:
    name: str  # as jobs call it
    source: str  # a Hugging Face id or a folder
    precision: Precision = "exact"
    base: str | None = None
    trust_remote_code: bool = False


def prepare_to_serve(backend: Backend, choices: Sequence[ModelChoice], device: Device) -> list[ServedModel]:
    """A model that cannot be prepared goes on record, so that the jobs that wait for it can say why."""
    served: dict[tuple[str, str], ServedModel] = {}
    for choice in choices:
        if (choice.name, choice.precision) in served:
            raise UsageError(f"--model names {choice.name} twice")
        try:
            model = prepare(
                choice.source,
                backend.settings.model_cache,
                precision=choice.precision,
                base=choice.base,
                trust_remote_code=choice.trust_remote_code,
            )
        except ModelError as error:
            failed = Registration(
                id=new_worker_id(),
                model=choice.name,
                precision=choice.precision,
                fingerprint=None,
                device=device.name,
                problem=str(error),
            )
            with suppress(UnavailableError):
                backend.workers.announce(failed.id, [failed])
            raise
        served[choice.name, choice.precision] = ServedModel(choice.name, model)
    return list(served.values())


def serve(backend: Backend, config: WorkerConfig) -> None:
    """Until SIGTERM or SIGINT, after which it records its finished rows and hands the rest back."""
    names = ", ".join(f"{model.name} ({model.prepared.precision})" for model in config.models)
    log.info("Worker %s serves %s on %s.", config.worker_id, names, config.device.name)
    broker = backend.broker.location if backend.broker else "none"
    log.info("Database: %s. Storage: %s. Broker: %s.", backend.database.location, backend.storage.location, broker)
    if backend.broker:
        from ovbatch_worker.process.consumer import serve_with_celery

        serve_with_celery(backend, backend.broker, config)
    else:
        with suppress(KeyboardInterrupt), LocalWorker(backend, config, grace_seconds=GRACE_SECONDS) as worker:
            while True:
                worker.tick()
    log.info("Worker %s has stopped.", config.worker_id)
