"""The command that starts the REST API."""

import typer

app = typer.Typer()
