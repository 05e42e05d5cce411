"""The commands that start a job."""

import sys
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from ovbatch.commands.exit_codes import ExitCode
from ovbatch.options.groups import with_groups
from ovbatch.options.help import SectionedHelp
from ovbatch.options.job import JobFlags, OutputPath
from ovbatch.options.table import TableFlags
from ovbatch.options.worker import DeviceFlags, SourceFlags
from ovbatch_core.errors import OvbatchError
from ovbatch_worker.process.spawn import end_runner, send_to_runner, spawn_runner

if TYPE_CHECKING:
    from ovbatch.connections.base import Connection
    from ovbatch.connections.submission import Submission
    from ovbatch_core.writers.destination import Output

app = typer.Typer()


@app.command(cls=SectionedHelp)
@with_groups
def run(
    job: JobFlags,
    source: SourceFlags,
    device: DeviceFlags,
    table: TableFlags,
    output: OutputPath = None,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="Run only a sample, and print the time, tokens and size to expect.")
    ] = False,
) -> None:
    """Run a file of requests, and write one result for each row.

    \b
    Run rows that have `prompt`, `messages`, or `context` and `choices`:
      ovbatch run rows.jsonl -m HuggingFaceTB/SmolLM2-135M-Instruct -o out.jsonl
    Label a spreadsheet:
      ovbatch run reviews.csv -m MODEL --template "{review}" -o out.csv \\
        --question "What is the sentiment?" --labels positive,negative
    Extract fields into columns:
      ovbatch run orders.csv -m MODEL --kind chat --json-schema order.json \\
        --template "Extract the order: {message}" --flatten -o out.csv
    Embed a column:
      ovbatch run corpus.csv -m sentence-transformers/all-MiniLM-L6-v2 \\
        --text-column body -o vectors.parquet

    INPUT is one or more files, globs or folders: local, at s3:// or hf://, or - for standard input. The formats are
    JSONL, JSON, CSV, TSV, Excel, Parquet, Arrow and text, and gzip and zstd are unpacked. INPUT may also be a folder of
    documents, or a database with --query.

    If the command is interrupted, run it again to resume. `ovbatch check` takes the same flags, and shows what would
    run.
    """
    runner = spawn_runner()  # first, so that it does its imports while this process does its own
    try:
        from ovbatch.connections import connect
        from ovbatch.connections.preload import preload_for
        from ovbatch_core.storage.arrow_setup import keep_pandas_from_arrow

        keep_pandas_from_arrow()
        submission = job.submission()
        preload = preload_for(submission, device.to_device(), source.base)
        send_to_runner(runner, preload.model_dump_json() if preload else "")
        destination = table.output(output, inputs=job.inputs)
        with connect(worker_options=replace(device.worker_options(source), early_runner=runner)) as jobs:
            if estimate:
                _estimate(jobs, submission, destination)
            else:
                to_terminal = output in (None, "-") and not table.to_table and sys.stdout.isatty()
                _run(jobs, submission, destination, to_terminal=to_terminal)
    finally:
        end_runner(runner)


def _run(jobs: "Connection", submission: "Submission", destination: "Output", *, to_terminal: bool) -> None:
    from ovbatch.terminal.auto import auto_hint
    from ovbatch.terminal.preview import example_table, terminal_width
    from ovbatch.terminal.progress import progress_display
    from ovbatch.terminal.reports import summary

    batch = jobs.submit_or_resume(submission)
    try:
        with jobs.delivering(batch.id, destination) as deliver:
            with progress_display() as display:
                batch = jobs.finish(batch.id, display.update)
            if batch.status == "completed":
                deliver()
    except KeyboardInterrupt:
        typer.echo(f"Interrupted. Finished rows are kept; run the same command to resume {batch.id}.", err=True)
        raise typer.Exit(ExitCode.INTERRUPTED) from None
    hint = auto_hint(batch, display.speed.seconds, jobs.local_device)
    typer.echo(summary(batch, speed=display.speed, written_to=str(destination), hint=hint), err=True)
    if batch.status == "completed" and not to_terminal:
        with suppress(OvbatchError):  # the results are delivered, so an outage must not fail the command
            typer.echo("\n" + example_table(jobs.examples(batch.id), terminal_width(sys.stderr)), err=True)
    raise typer.Exit(ExitCode.of(batch))


def _estimate(jobs: "Connection", submission: "Submission", destination: "Output") -> None:
    from ovbatch.estimate import estimate_job
    from ovbatch.terminal.preview import estimate_report, terminal_width
    from ovbatch.terminal.progress import progress_display

    with progress_display() as display:
        estimate = estimate_job(jobs, submission, destination.format, display.update)
    typer.echo(estimate_report(estimate, terminal_width(sys.stdout)))


@app.command(cls=SectionedHelp)
@with_groups
def submit(job: JobFlags, table: TableFlags) -> None:
    """Hand a file of requests to the workers, and print the job's id.

    \b
    job=$(ovbatch submit corpus.jsonl -m sentence-transformers/all-MiniLM-L6-v2)
    ovbatch results "$job" --wait -o vectors.parquet

    INPUT is as for `ovbatch run`. With --to-table, the workers load the results as they finish.
    """
    from ovbatch.connections import connect

    with connect() as jobs:
        batch = jobs.submit(replace(job.submission(), destination=table.destination()))
    typer.echo(batch.id)
    if batch.waiting_reason:
        typer.echo(f"The job waits: {batch.waiting_reason}", err=True)
