"""The commands that look at a job, or change one."""

import json
from typing import Annotated

import typer

from ovbatch.commands.flag_groups import with_groups
from ovbatch.commands.flags import AsJson, DefaultFlags, DeviceFlags, JobId
from ovbatch.commands.worker_flags import SourceFlags
from ovbatch.exit_codes import ExitCode

app = typer.Typer()


@app.command()
def status(
    job_id: JobId,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show progress until the job ends.")] = False,
) -> None:
    """Show how far a job is, and why it waits if it does. With --json, as OpenAI's batch object."""
    from ovbatch.connection import connect
    from ovbatch.display import progress_display
    from ovbatch.summary import summary

    with connect() as jobs:
        batch = jobs.status(job_id)
        if watch:
            with progress_display() as display:
                batch = jobs.wait(job_id, display.update)
    typer.echo(batch.model_dump_json(indent=2) if as_json else summary(batch))
    if watch:
        raise typer.Exit(ExitCode.of(batch))


@app.command("list")
def list_jobs(
    as_json: AsJson = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Show only this many.")] = None,
) -> None:
    """List the jobs, newest first."""
    from ovbatch.connection import connect
    from ovbatch.summary import job_table

    with connect() as jobs:
        batches = jobs.newest(limit)
    if as_json:
        typer.echo(json.dumps([batch.model_dump(mode="json") for batch in batches], indent=2))
    else:
        typer.echo(job_table(batches) if batches else "There are no jobs yet.")


@app.command()
def cancel(job_id: JobId) -> None:
    """Stop a job. Its finished rows are kept."""
    from ovbatch.connection import connect

    with connect() as jobs:
        typer.echo(f"{job_id} is {jobs.cancel(job_id).status.value}.", err=True)


@app.command()
@with_groups
def retry(job_id: JobId, overrides: DefaultFlags, source: SourceFlags, device: DeviceFlags) -> None:
    """Run a job's failed, unfinished and lost rows again, with any options given here put above the rows' own.

    With no broker and no worker for the job's model, the rows run here and now.
    """
    from ovbatch.connection import connect
    from ovbatch.display import progress_display
    from ovbatch.summary import summary

    with connect(own_worker=device.own_worker(source)) as jobs:
        batch = jobs.retry(job_id, overrides.given())
        if jobs.can_work_on(batch):
            with progress_display() as display:
                batch = jobs.finish(job_id, display.update)
    typer.echo(summary(batch), err=True)
    if batch.status.is_final:
        raise typer.Exit(ExitCode.of(batch))


@app.command()
def delete(job_id: JobId) -> None:
    """Delete a job with its input and results. A job that runs is stopped."""
    from ovbatch.connection import connect

    with connect() as jobs:
        jobs.delete(job_id)
    typer.echo(f"{job_id} is deleted.", err=True)
