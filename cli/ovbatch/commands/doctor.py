"""The command that checks a machine and its services."""

import typer

from ovbatch.commands.exit_codes import ExitCode

app = typer.Typer()


@app.command()
def doctor() -> None:
    """Check this machine and its services.

    It covers the devices, memory, database, storage, broker and workers, and says how to mend what is wrong.
    """
    from ovbatch.diagnostics.environment import check_environment
    from ovbatch_core.settings import read_settings

    is_healthy = True
    for finding in check_environment(read_settings()):
        typer.echo(f"{finding.verdict:<5} {finding.subject:<13} {finding.text}")
        if finding.remedy:
            typer.echo(f"{'':<19} {finding.remedy}")
        is_healthy &= finding.verdict != "FAIL"
    raise typer.Exit(ExitCode.SUCCEEDED if is_healthy else ExitCode.FAILED)
