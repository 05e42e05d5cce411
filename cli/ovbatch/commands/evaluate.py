"""The command that runs lm-evaluation-harness."""

import typer

app = typer.Typer()
