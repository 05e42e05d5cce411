"""The `ovbatch` command. Each subcommand imports what it needs when it runs, so that help answers at once."""

import gc
import io
import os
import signal
import sys
from dataclasses import dataclass
from typing import Annotated

import typer

from ovbatch.commands import check, compare, doctor, evaluate, jobs, maintenance, models, run, serve, sync, workers
from ovbatch.commands.exit_codes import ExitCode
from ovbatch.options.groups import with_groups
from ovbatch_core.errors import OvbatchError, UsageError
from ovbatch_core.logs import start_logging

app = typer.Typer(
    name="ovbatch",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for group in (run, sync, check, jobs, compare, evaluate, serve, workers, maintenance, models, doctor):
    app.add_typer(group.app)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"ovbatch {version('ovbatch')}")
        raise typer.Exit


@dataclass(frozen=True)
class _SettingFlags:
    """The API key has no flag, since every user of a machine can read its command lines."""

    home: Annotated[str | None, typer.Option(metavar="FOLDER", help="In place of OVBATCH_HOME.")] = None
    model_cache: Annotated[str | None, typer.Option(metavar="FOLDER", help="In place of OVBATCH_MODEL_CACHE.")] = None
    database_url: Annotated[str | None, typer.Option(metavar="URL", help="In place of OVBATCH_DATABASE_URL.")] = None
    broker_url: Annotated[str | None, typer.Option(metavar="URL", help="In place of OVBATCH_BROKER_URL.")] = None
    storage_url: Annotated[str | None, typer.Option(metavar="URL", help="In place of OVBATCH_STORAGE_URL.")] = None
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help="In place of OVBATCH_URL.")] = None
    lease_seconds: Annotated[float | None, typer.Option(min=1, help="In place of OVBATCH_LEASE_SECONDS.")] = None


@app.callback()
@with_groups
def _root(
    settings: _SettingFlags,
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Batch inference on OpenVINO: complete, score, label, embed or rerank every row of a file.

    \b
    ovbatch run rows.jsonl -m HuggingFaceTB/SmolLM2-135M-Instruct -o out.jsonl
    ovbatch run --help
    """
    os.environ.update(
        {f"OVBATCH_{name.upper()}": str(value) for name, value in vars(settings).items() if value is not None}
    )


def main() -> None:
    start_logging(is_service=False)
    # A window is thousands of live rows. Collecting at the default rate takes up to a third of ingest and export.
    gc.set_threshold(50_000)
    # SIGINT too, because a shell starts a background command with it ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.default_int_handler)
        # A pipe or a file would get the system's legacy code page, which lacks most characters.
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
    try:
        app(windows_expand_args=False)  # or $NAME, %NAME%, ? and * would be replaced, in a template too
    except OvbatchError as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(ExitCode.USAGE if isinstance(error, UsageError) else ExitCode.FAILED)
    except KeyboardInterrupt:
        sys.exit(ExitCode.INTERRUPTED)
    finally:
        gc.freeze()  # or Python would scan all that was imported, as it exits
