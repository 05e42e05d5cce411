"""The commands that start and list workers."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ovbatch.commands.exit_codes import ExitCode
from ovbatch.options.groups import with_groups
from ovbatch.options.job import AsJson
from ovbatch.options.worker import DeviceFlags, ServedFlags
from ovbatch_core.errors import UsageError
from ovbatch_core.logs import start_logging

if TYPE_CHECKING:
    from ovbatch_core.settings import Settings

app = typer.Typer()


@app.command()
@with_groups
def worker(
    served: ServedFlags,
    device: DeviceFlags,
    cpus: Annotated[str | None, typer.Option(help="Pin the worker to these processors, such as 0-7,16.")] = None,
    exit_when_idle: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Exit with status 0 after this long with no work.")
    ] = None,
    health_file: Annotated[
        Path | None, typer.Option(help="Touch this file each second while the worker lives, for a liveness probe.")
    ] = None,
) -> None:
    """Work on jobs until stopped.

    With OVBATCH_BROKER_URL it is a Celery worker. Without it, it polls the database.

    \b
    ovbatch worker --model HuggingFaceTB/SmolLM2-135M-Instruct
    ovbatch worker --model tuned=./checkpoint --cpus 0-7
    """
    if not served.models:
        raise UsageError("a worker needs a model; pass --model")
    if cpus:
        _pin_to_cpus(cpus)
    start_logging(is_service=True)
    from ovbatch_core.backend import Backend
    from ovbatch_worker.process.main import prepare_worker, serve

    with (
        Backend(database_settings()) as backend,
        prepare_worker(backend, served.choices(), device.to_device(), **vars(served.source)) as config,
    ):
        serve(backend, config, idle_seconds=exit_when_idle, health_file=health_file)


@app.command()
def workers(
    as_json: AsJson = False,
    health: Annotated[
        bool, typer.Option("--health", help="Print nothing, and fail unless a worker on this host is alive and well.")
    ] = False,
) -> None:
    """List the workers, their models and their state."""
    from ovbatch.terminal.reports import worker_table
    from ovbatch_core.backend import Backend
    from ovbatch_core.jobs.service import JobService
    from ovbatch_worker.process.host_lock import is_on_this_host

    with Backend(database_settings()) as backend:
        statuses = JobService(backend).workers()
    if health:
        is_healthy = any(
            each.is_alive and not each.registration.problem and is_on_this_host(each.registration.id)
            for each in statuses
        )
        raise typer.Exit(ExitCode.SUCCEEDED if is_healthy else ExitCode.FAILED)
    if as_json:
        entries = [asdict(each) for each in statuses]
        typer.echo(json.dumps([entry.pop("registration") | entry for entry in entries], indent=2))
    else:
        typer.echo(worker_table(statuses) if statuses else "There are no workers.")


def database_settings() -> "Settings":
    """The settings of a command that cannot work through a server."""
    from ovbatch_core.settings import read_settings

    settings = read_settings()
    if settings.url and not settings.database_url:
        raise UsageError("this command needs the database itself; set OVBATCH_DATABASE_URL, or unset OVBATCH_URL")
    return settings


def _pin_to_cpus(cpus: str) -> None:
    """The runner inherits it, and OpenVINO starts one thread for each processor that it may use."""
    if sys.platform != "linux":
        raise UsageError("--cpus works on Linux only; use --threads")
    available, wanted = os.sched_getaffinity(0), set[int]()
    for part in cpus.split(","):
        first, _, last = part.strip().partition("-")
        if not (first.isdecimal() and (last or first).isdecimal() and {int(first), int(last or first)} <= available):
            raise UsageError(f"--cpus {cpus} must list processors among {min(available)}-{max(available)}")
        wanted.update(range(int(first), int(last or first) + 1))
    if not wanted:
        raise UsageError(f"--cpus {cpus} lists no processor; write the lower number first")
    os.sched_setaffinity(0, wanted)
