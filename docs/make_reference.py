"""Prints docs/reference.md, from the commands' help and the settings' descriptions."""

from collections.abc import Iterator
from typing import Any

import typer

from ovbatch.main import app
from ovbatch_core.settings import Settings

INTRODUCTION = """# Commands and settings

`make docs` writes this page from the program.

| exit status | meaning |
| --- | --- |
| 0 | Every row succeeded |
| 1 | The job failed or was cancelled, or a service is out of order |
| 2 | Wrong usage, or a refused input |
| 3 | The job finished, and some rows failed |
| 130 | Interrupted; the same command resumes |
"""


def settings() -> Iterator[str]:
    yield "## Settings\n\n| variable | meaning | default |\n| --- | --- | --- |"
    for name, field in Settings.model_fields.items():
        default = "" if field.default_factory or field.default is None else field.default
        yield f"| `OVBATCH_{name.upper()}` | {field.description} | {default} |"
    yield "\nThe home and the model cache default to the platform's folders for a user's data and cache.\n"


def commands(command: Any, name: str, parent: Any = None) -> Iterator[str]:
    context = typer.Context(command, info_name=name, parent=parent, terminal_width=110, help_option_names=[])
    if not hasattr(command, "commands"):
        yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    for child_name, child in getattr(command, "commands", {}).items():
        yield from commands(child, child_name, context)


if __name__ == "__main__":
    print("\n".join([INTRODUCTION, *settings(), *commands(typer.main.get_command(app), "ovbatch")]).rstrip())
