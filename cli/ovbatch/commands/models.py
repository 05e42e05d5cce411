"""The commands that look after the model cache."""

import typer

app = typer.Typer()
