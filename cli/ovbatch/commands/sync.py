"""The command that makes a table mirror its source."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from ovbatch.commands.exit_codes import ExitCode
from ovbatch.options.groups import with_groups
from ovbatch.options.help import SectionedHelp
from ovbatch.options.job import AsJson, JobFlags
from ovbatch.options.table import TableFlags
from ovbatch.options.worker import DeviceFlags, SourceFlags
from ovbatch_core.errors import UsageError

app = typer.Typer()


@app.command(cls=SectionedHelp)
@with_groups
def sync(
    job: JobFlags,
    table: TableFlags,
    source: SourceFlags,
    device: DeviceFlags,
    delete_missing: Annotated[
        bool, typer.Option("--delete-missing", help="Delete the rows whose id has left the source.")
    ] = False,
    allow_mass_delete: Annotated[
        bool, typer.Option("--allow-mass-delete", help="Delete even if the source is empty or has lost most rows.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count what would change.")] = False,
    as_json: AsJson = False,
) -> None:
    """Keep a database table up to date with INPUT.

    \b
    ovbatch sync docs/ --chunk 200 -m sentence-transformers/all-MiniLM-L6-v2 \\
      --to-table passages --to-url postgresql://app@db/search --delete-missing

    Only the rows that are new or changed are computed. INPUT is as for `ovbatch run`, and its rows need ids.
    """
    from ovbatch.connections import connect
    from ovbatch.sync.run import SyncOptions, sync_table
    from ovbatch.terminal.progress import progress_display
    from ovbatch.terminal.tables import indented
    from ovbatch_core.settings import read_settings

    if (destination := table.destination()) is None:
        raise UsageError("sync needs --to-table")
    asked = SyncOptions(
        table=destination, delete_missing=delete_missing, allow_mass_delete=allow_mass_delete, dry_run=dry_run
    )
    settings, worker = read_settings(), device.worker_options(source)
    with connect(settings, worker) as jobs, progress_display() as display:
        counts = sync_table(jobs, job.submission(), asked, worker, settings, display.update)
    if as_json:
        typer.echo(json.dumps(asdict(counts), indent=2))
    else:
        heading = f"A sync of {destination.name} would find" if dry_run else f"{destination.name} is up to date"
        heading += ", but for the rows that failed" * bool(counts.failed and not dry_run)
        unit = "chunk" if job.embedding.chunk else "row"
        typer.echo(f"{heading}\n" + indented(counts.lines(unit, dry_run=dry_run)))
    raise typer.Exit(ExitCode.SOME_ROWS_FAILED if counts.failed else ExitCode.SUCCEEDED)
