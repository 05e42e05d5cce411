"""The command that validates an input file without running it."""

import typer

from ovbatch.commands.exit_codes import ExitCode
from ovbatch.options.groups import with_groups
from ovbatch.options.help import SectionedHelp
from ovbatch.options.job import JobFlags
from ovbatch.options.worker import SourceFlags

app = typer.Typer()


@app.command(cls=SectionedHelp)
@with_groups
def check(job: JobFlags, source: SourceFlags) -> None:
    """Check a file's rows without running them.

    \b
    ovbatch check reviews.csv --template "Summarise: {body}" -m MODEL

    It takes the flags of `ovbatch run`, and ignores those that only affect a running job, such as --priority. With
    --model it also counts the tokens, and finds the rows that will not fit.
    """
    from ovbatch.diagnostics.input_file import check_rows

    checked = check_rows(job.submission(), base=source.base, trust_remote_code=source.trust_remote_code)
    typer.echo(checked.report())
    raise typer.Exit(ExitCode.SOME_ROWS_FAILED if checked.validator.failures else ExitCode.SUCCEEDED)
