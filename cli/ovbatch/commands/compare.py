"""The command that compares two jobs."""

from typing import Annotated

import typer

from ovbatch.options.job import AsJson, JobId

app = typer.Typer()


@app.command()
def compare(
    first: JobId,
    second: JobId,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write the rows that changed or failed: .jsonl, .parquet or .csv."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare two jobs that ran the same rows.

    \b
    ovbatch compare batch_1f43b8f3a09c4d27 batch_7c02e5d1b6f84a90 -o changed.csv

    It gives the second job's metric minus the first's, and says whether the difference is statistically significant.
    `ovbatch list` shows the jobs' ids.
    """
    from ovbatch.comparison.jobs import compare_jobs
    from ovbatch.connections import connect
    from ovbatch.terminal.comparison import comparison_summary
    from ovbatch_core.writers.destination import Output

    destination = None if output is None else Output(output)
    with connect() as jobs:
        found = compare_jobs(jobs, first, second, destination)
    typer.echo(found.model_dump_json(indent=2) if as_json else comparison_summary(found, output))
