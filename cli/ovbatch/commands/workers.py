"""The commands of whoever runs the workers."""

import json
import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ovbatch.commands.exit_codes import ExitCode
from ovbatch.options.groups import with_groups
from ovbatch.options.job import AsJson, DeviceFlags
from ovbatch.options.worker import ServedFlags
from ovbatch_core.errors import UsageError
from ovbatch_core.logs import start_logging

if TYPE_CHECKING:
    from ovbatch_core.settings import Settings

app = typer.Typer()
database = typer.Typer(no_args_is_help=True, help="Look after the database.")
app.add_typer(database, name="db")


@app.command()
@with_groups
def worker(
    served: ServedFlags,
    device: DeviceFlags,
    cpus: Annotated[str | None, typer.Option(help="Pin the worker to these processors, such as 0-7,16.")] = None,
) -> None:
    """Work on jobs until stopped: as a Celery worker where a broker is set, else by polling the database.

    \b
    ovbatch worker --model HuggingFaceTB/SmolLM2-135M-Instruct
    ovbatch worker --model tuned=./checkpoint --cpus 0-7
    """
    if not served.models:
        raise UsageError("a worker needs a model; pass --model")
    if cpus:
        _pin(cpus)
    start_logging(is_service=True)
    from ovbatch_core.backend import Backend
    from ovbatch_worker.process.config import worker_config
    from ovbatch_worker.process.main import prepare_to_serve, serve

    with Backend(_database_settings()) as backend:
        models = prepare_to_serve(backend, served.choices(), device.chosen())
        with worker_config(backend.settings, models, device.chosen()) as config:
            serve(backend, config)


@app.command()
def workers(
    as_json: AsJson = False,
    health: Annotated[
        bool, typer.Option("--health", help="Print nothing, and fail unless a worker on this host is alive and well.")
    ] = False,
) -> None:
    """List the workers, with their models and when each was last heard from."""
    from ovbatch.terminal.reports import worker_table
    from ovbatch_core.backend import Backend
    from ovbatch_worker.process.host_lock import is_on_this_host

    with Backend(_database_settings()) as backend:
        statuses = backend.workers.statuses()
    if health:
        well = any(
            seen.is_alive and not seen.registration.problem and is_on_this_host(seen.registration.id)
            for seen in statuses
        )
        raise typer.Exit(ExitCode.SUCCEEDED if well else ExitCode.FAILED)
    if as_json:
        entries = [asdict(seen) for seen in statuses]
        typer.echo(json.dumps([entry.pop("registration") | entry for entry in entries], indent=2))
    else:
        typer.echo(worker_table(statuses) if statuses else "There are no workers.")


@app.command()
def gc(
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Also delete the jobs that ended this long ago.")
    ] = None,
    unknown_jobs: Annotated[
        bool,
        typer.Option(
            "--unknown-jobs", help="Also remove the jobs that this database does not know. They may be another's."
        ),
    ] = False,
) -> None:
    """Remove the files that nothing can record any more, and old jobs if asked. It is safe while jobs run."""
    from ovbatch_core.backend import Backend
    from ovbatch_core.jobs.cleanup import collect_garbage

    with Backend(_database_settings()) as backend:
        removed = collect_garbage(
            backend, None if older_than is None else older_than * 86_400, unknown_jobs=unknown_jobs
        )
    typer.echo(
        f"Removed {removed.jobs:,} old jobs, {removed.folders:,} stray folders and {removed.files:,} stray files."
    )
    if removed.spared:
        typer.echo(
            f"{backend.storage.location} holds {removed.spared:,} jobs that {backend.database.location} does not know, "
            "and they are left alone. Check OVBATCH_DATABASE_URL; if they are nobody's, pass --unknown-jobs.",
            err=True,
        )


@database.command()
def upgrade() -> None:
    """Bring the database's schema up to this version's. Several may start at once."""
    import ovbatch_migrations
    from ovbatch_core.backend import open_database
    from ovbatch_core.db.migrate import upgrade_schema

    opened = open_database(_database_settings())
    try:
        found = upgrade_schema(opened)
    finally:
        opened.close()
    state = "already has" if found == ovbatch_migrations.HEAD else "now has"
    typer.echo(f"{opened.location} {state} schema {ovbatch_migrations.HEAD}.")


def _database_settings() -> "Settings":
    from ovbatch_core.settings import read_settings

    settings = read_settings()
    if settings.url and not settings.database_url:
        raise UsageError("this command needs the database itself; set OVBATCH_DATABASE_URL, or unset OVBATCH_URL")
    return settings


def _pin(cpus: str) -> None:
    """The runner inherits it, and OpenVINO starts one thread for each processor that it may use."""
    if not hasattr(os, "sched_setaffinity"):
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
