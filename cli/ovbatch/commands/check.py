"""The command that validates an input file without running it."""

import typer

from ovbatch.commands.exit_codes import ExitCode
from ovbatch.options.groups import with_groups
from ovbatch.options.job import JobFlags
from ovbatch.options.worker import SourceFlags

app = typer.Typer()


@app.command()
@with_groups
def check(job: JobFlags, source: SourceFlags) -> None:
    """Check a file's rows without running them. It takes `run`'s flags, and ignores those that only steer a job.

    With --model it also counts the tokens, and finds the rows that will not fit.

    \b
    ovbatch check reviews.csv --template "Summarise: {body}" --model HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from ovbatch.diagnostics.input_file import check_rows

    checked = check_rows(job.submission(), base=source.base, trust_remote_code=source.trust_remote_code)
    typer.echo(checked.report())
    raise typer.Exit(ExitCode.SOME_ROWS_FAILED if checked.validator.failures else ExitCode.SUCCEEDED)
