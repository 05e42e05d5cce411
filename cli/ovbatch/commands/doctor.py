"""The commands that check a machine, its services and its devices."""

from typing import Annotated, Literal

import typer

from ovbatch.commands.exit_codes import ExitCode
from ovbatch.options.groups import with_groups
from ovbatch.options.worker import DeviceFlags, SourceFlags

app = typer.Typer()

_SELFTEST_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)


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


@app.command()
@with_groups
def selftest(
    device: DeviceFlags,
    source: SourceFlags,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", "-m", metavar="MODEL", help="Default: three small ones, 0.5 GB in all. Repeatable."),
    ] = None,
    precision: Annotated[
        Literal["exact", "half", "int8", "int4"], typer.Option(help="The weights and arithmetic to use.")
    ] = "exact",
) -> None:
    """Run every kind of row on a device and on the CPU, compare the answers, and time both.

    The report is fit for a bug tracker: it holds no setting, path or data of yours. Exits with 1 if a row fails.

    \b
    ovbatch selftest --device GPU
    ovbatch selftest --device GPU --precision half --model Qwen/Qwen3-0.6B
    """
    from ovbatch.diagnostics.selftest.report import write_report
    from ovbatch_core.settings import read_settings
    from ovbatch_worker.models.cache import prepare

    cache, chosen = read_settings().model_cache, device.to_device()
    chosen.check_present()
    prepared = [prepare(model, cache, precision=precision, **vars(source)) for model in models or _SELFTEST_MODELS]
    raise typer.Exit(ExitCode.SUCCEEDED if write_report(prepared, chosen, typer.echo) else ExitCode.FAILED)
