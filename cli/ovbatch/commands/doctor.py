"""The command that checks a machine and its services."""

import typer

app = typer.Typer()
