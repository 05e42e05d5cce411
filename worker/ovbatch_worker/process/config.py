"""A worker's configuration, which the supervisor passes to each runner that it starts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from ovbatch_core.constants import Precision
from ovbatch_core.domain.jobs import ModelVersion
from ovbatch_core.scratch import scratch_folder
from ovbatch_core.settings import Settings
from ovbatch_worker.engines.device import Device
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.process.host_lock import new_worker_id


@dataclass(frozen=True)
class ServedModel:
    name: str  # the name that jobs use
    prepared: PreparedModel  # for `auto`, the exact one
    is_auto: bool = False
    draft: PreparedModel | None = None  # what `auto` computes with first, if anything is faster

    @property
    def precision(self) -> Precision:
        return "auto" if self.is_auto else self.prepared.precision

    @property
    def version(self) -> ModelVersion:
        model = self.prepared
        width = model.width if model.kind == "embedding" else None
        return ModelVersion(self.name, self.precision, model.fingerprint, width, model.classifier)


class Preload(BaseModel):
    """What a runner that was started early can compile before it has its config."""

    model: PreparedModel
    device: Device
    avoids_pipeline: bool
    keeps_16_bit: bool  # for a job so short that widening the weights would take longer than it gains


class WorkerConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    worker_id: str
    settings: Settings
    models: tuple[ServedModel, ...]
    device: Device
    state_file: Path
    job_id: str | None = None  # the only job to work on, until the supervisor names another
    engines: str = "ovbatch_worker.engines.loader:ModelEngines"
    """The class that loads a model's engines, by name, since the runner is another process."""


@contextmanager
def worker_config(
    settings: Settings, models: Sequence[ServedModel], device: Device, *, job_id: str | None = None
) -> Iterator[WorkerConfig]:
    """The config of a new worker, with a temporary file for its runner's state."""
    device.check_present()
    with scratch_folder() as folder:
        yield WorkerConfig(
            worker_id=new_worker_id(),
            settings=settings,
            models=tuple(models),
            device=device,
            state_file=folder / "runner-state",
            job_id=job_id,
        )
