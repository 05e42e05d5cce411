"""The commands that show, change and export existing jobs."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from ovbatch.commands.exit_codes import ExitCode
from ovbatch.options.groups import with_groups
from ovbatch.options.job import AsJson, DefaultFlags, JobId, OutputPath
from ovbatch.options.table import TableFlags
from ovbatch.options.worker import DeviceFlags, SourceFlags
from ovbatch_core.errors import OvbatchError, UsageError

app = typer.Typer()


@app.command()
def status(
    job_id: JobId,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", help="Show progress until the job ends.")] = False,
) -> None:
    """Show how far a job is, and why it waits if it does. With --json, as OpenAI's batch object."""
    from ovbatch.connections import connect
    from ovbatch.terminal.progress import progress_display
    from ovbatch.terminal.reports import summary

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
    from ovbatch.connections import connect
    from ovbatch.terminal.reports import job_table

    with connect() as jobs:
        batches = jobs.newest(limit)
    if as_json:
        typer.echo(json.dumps([batch.model_dump(mode="json") for batch in batches], indent=2))
    else:
        typer.echo(job_table(batches) if batches else "There are no jobs yet.")


@app.command()
def cancel(job_id: JobId) -> None:
    """Stop a job. Its finished rows are kept."""
    from ovbatch.connections import connect

    with connect() as jobs:
        typer.echo(f"{job_id} is {jobs.cancel(job_id).status.value}.", err=True)


@app.command()
@with_groups
def retry(job_id: JobId, overrides: DefaultFlags, source: SourceFlags, device: DeviceFlags) -> None:
    """Run a job's failed, unfinished and lost rows again.

    Options given here override the rows' own. With no broker and no worker for the job's model, this command runs the
    rows itself.
    """
    from ovbatch.connections import connect
    from ovbatch.terminal.progress import progress_display
    from ovbatch.terminal.reports import summary

    with connect(worker_options=device.worker_options(source)) as jobs:
        batch = jobs.retry(job_id, overrides.row_fields())
        if jobs.would_run_locally(batch):
            with progress_display() as display:
                batch = jobs.finish(job_id, display.update)
    typer.echo(summary(batch), err=True)
    if batch.status.is_final:
        raise typer.Exit(ExitCode.of(batch))


@app.command()
def delete(job_id: JobId) -> None:
    """Delete a job with its input and results. A job that runs is stopped."""
    from ovbatch.connections import connect

    with connect() as jobs:
        jobs.delete(job_id)
    typer.echo(f"{job_id} is deleted.", err=True)


@app.command()
@with_groups
def results(
    job_id: JobId,
    table: TableFlags,
    output: OutputPath = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the job to end.")] = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Write each row as JSONL as it finishes, until the job ends.")
    ] = False,
    partial: Annotated[bool, typer.Option("--partial", help="Write the finished rows of an unfinished job.")] = False,
    changed_only: Annotated[
        bool, typer.Option("--changed-only", help="Leave out the rows that --reuse copied from an earlier job.")
    ] = False,
) -> None:
    """Write a job's results, in input order.

    \b
    ovbatch results "$job" -o vectors.parquet
    ovbatch results "$job" --to-table documents --to-url postgresql://app@db/app
    """
    from ovbatch.connections import connect
    from ovbatch.terminal.progress import progress_display

    if follow:
        if table.destination() or changed_only:
            raise UsageError("--follow writes every row as JSONL, so it takes neither --to-table nor --changed-only")
        raise typer.Exit(_follow(job_id, output))
    destination = table.output(output, inputs=[], changed_only=changed_only)
    with connect() as jobs:
        batch = jobs.status(job_id)
        destination.refuse_if_input(batch.input_name)
        if wait:
            with progress_display() as display:
                batch = jobs.wait(job_id, display.update)
        if batch.status not in ("completed", "finalizing") and not partial:
            state = f"{batch.status.value}, with {batch.finished_rows:,} of {batch.request_counts.total:,} rows done"
            remedy = f"run `ovbatch retry {job_id}`" if batch.status.is_final else "pass --wait"
            raise OvbatchError(f"{job_id} is {state}; {remedy}, or pass --partial for those rows")
        jobs.write_results(job_id, destination)
    if changed_only:
        left_out = f"{batch.reused_rows:,} of {batch.finished_rows:,} rows are left out"
        typer.echo(f"{left_out}: those that --reuse copied, even where the id or another column is new.", err=True)
    if batch.status == "completed" and batch.request_counts.failed:
        raise typer.Exit(ExitCode.SOME_ROWS_FAILED)


def _follow(job_id: str, output: str | None) -> ExitCode:
    from ovbatch.connections import connect
    from ovbatch.terminal.progress import progress_display
    from ovbatch.terminal.reports import summary
    from ovbatch_core.locations import locate
    from ovbatch_core.writers.destination import Output

    path = None if output is None else locate(output)
    if not isinstance(path, Path | None) or (destination := Output(output)).format != "jsonl":
        raise UsageError(f"--follow cannot add to {path} as rows finish; name a local .jsonl file")

    # A bar would be drawn over rows that reach the terminal, also through a pipe.
    with connect() as jobs, progress_display(plain=path is None) as display:
        batch = jobs.status(job_id)
        destination.refuse_if_input(batch.input_name)
        try:
            with path.open("wb") if path else nullcontext(sys.stdout.buffer) as stream:
                for lines in jobs.follow(job_id, display.update):
                    stream.write(lines.encode())
                    stream.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise OvbatchError(f"cannot write to {destination}: {error.strerror or error}") from None
    batch = display.batch or batch
    if batch.status != "completed":
        typer.echo(summary(batch), err=True)
    return ExitCode.of(batch)
