"""The command that validates a file without running it."""

import typer

app = typer.Typer()
