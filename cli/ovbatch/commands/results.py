"""The command that takes a job's results away."""

from typing import Annotated

import typer

from ovbatch.commands.flags import JobId, OutputPath
from ovbatch.exit_codes import ExitCode
from ovbatch_core.errors import OvbatchError

app = typer.Typer()


@app.command()
def results(
    job_id: JobId,
    output: OutputPath = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the job to end.")] = False,
    partial: Annotated[bool, typer.Option("--partial", help="Write the finished rows of an unfinished job.")] = False,
) -> None:
    """Write a job's results, in input order."""
    from ovbatch.connection import connect
    from ovbatch.display import progress_display
    from ovbatch_core.writers.output import Output

    destination = Output(output)
    with connect() as jobs:
        batch = jobs.status(job_id)
        if wait:
            with progress_display() as display:
                batch = jobs.wait(job_id, display.update)
        if batch.status != "completed" and not partial:
            state = f"{batch.status.value}, with {batch.finished_rows:,} of {batch.request_counts.total:,} rows done"
            remedy = f"run `ovbatch retry {job_id}`" if batch.status.is_final else "pass --wait"
            raise OvbatchError(f"{job_id} is {state}; {remedy}, or pass --partial for those rows")
        jobs.write_results(job_id, destination)
    if batch.status == "completed":
        raise typer.Exit(ExitCode.of(batch))
