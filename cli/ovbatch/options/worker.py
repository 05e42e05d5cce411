"""The flags that describe a worker: its models and its device."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from ovbatch_core.constants import Precision
from ovbatch_core.errors import UsageError

if TYPE_CHECKING:
    from ovbatch.connections.base import WorkerOptions
    from ovbatch_worker.engines.device import Device


@dataclass(frozen=True)
class SourceFlags:
    base: Annotated[str | None, typer.Option(help="A LoRA adapter's base model, where it has moved.")] = None
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let a model run its own Python code while it is converted.")
    ] = False


@dataclass(frozen=True)
class DeviceFlags:
    device: Annotated[str, typer.Option(help="CPU, GPU, or GPU.1 and so on.")] = "CPU"
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="CPU threads to use. Default: all.")] = None
    cache_gb: Annotated[
        float | None,
        typer.Option(
            min=0.001, metavar="GB", help="The size of each engine's KV cache. Default: from the free memory."
        ),
    ] = None

    def to_device(self) -> "Device":
        from ovbatch_worker.engines.device import Device

        return Device(self.device.upper(), self.threads, self.cache_gb)

    def worker_options(self, source: SourceFlags) -> "WorkerOptions":
        from ovbatch.connections.base import WorkerOptions

        return WorkerOptions(self.to_device(), source.base, source.trust_remote_code)


@dataclass(frozen=True)
class ServedFlags:
    source: SourceFlags
    models: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", metavar="[NAME=]MODEL", help="A Hugging Face id or a folder. Repeatable."),
    ] = None
    precisions: Annotated[
        list[str] | None,
        typer.Option("--precision", metavar="[exact|auto|half|int8|int4]", help="Default: exact. Repeatable."),
    ] = None

    def choices(self) -> list[tuple[str, str, Precision]]:
        """The name, source and precision of each model to serve."""
        wanted = self.precisions or ["exact"]
        precisions = [precision for precision in get_args(Precision) if precision in wanted]
        if unknown := set(wanted) - set(precisions):
            raise UsageError(f"--precision {min(unknown)} is not one of {', '.join(get_args(Precision))}")
        return [(*_name_and_source(text), precision) for text in self.models or () for precision in precisions]


def _name_and_source(text: str) -> tuple[str, str]:
    name, equals, source = text.partition("=")
    if not equals or Path(text).exists():  # runs/lr=0.1 is a folder
        return text, text
    if not name or not source:
        raise UsageError(f"--model {text!r} must be MODEL or NAME=MODEL")
    return name, source
