"""The commands that manage the model cache."""

import json
from typing import Annotated

import typer

from ovbatch.options.groups import with_groups
from ovbatch.options.job import AsJson, PrecisionFlag
from ovbatch.options.worker import DeviceFlags, SourceFlags

app = typer.Typer()
models = typer.Typer(no_args_is_help=True, help="Prepare, list, check and remove models.")
app.add_typer(models, name="models")

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A Hugging Face id, with @REVISION or :FILE.gguf if wanted, a folder, or a GGUF file."
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only describe the model: download no weights.")]

_CHECK_REPEATS = 4


@models.command()
@with_groups
def add(model: Model, source: SourceFlags, precision: PrecisionFlag = "exact", dry_run: DryRun = False) -> None:
    """Download and prepare a model now, so that its first job starts at once.

    Before the download, it says what the model can do, how it will be prepared and how much memory it needs.
    """
    from ovbatch.diagnostics.model import model_report
    from ovbatch_core.settings import read_settings
    from ovbatch_worker.engines.device import Device
    from ovbatch_worker.engines.draft import draft_precision
    from ovbatch_worker.models.cache import describe, prepare
    from ovbatch_worker.models.overview import Overview

    cache, announced = read_settings().model_cache, []

    def announce(overview: Overview) -> None:
        announced.append(overview)
        typer.echo(model_report(model, overview))

    if dry_run:
        announce(describe(model, cache, precision=precision, **vars(source)))
        return
    ready = prepare(model, cache, precision=precision, announce=announce, **vars(source))
    if precision == "auto" and (draft := draft_precision(ready, Device(), read_settings().draft_precision)):
        prepare(model, cache, precision=draft, **vars(source))
    if not announced:
        announce(Overview.of(ready))
    typer.echo(
        f"{model} is ready: {ready.architecture} {ready.kind} model, {ready.parameter_count / 1e6:,.0f}M parameters, "
        f"{ready.max_length:,} tokens, {precision}, fingerprint {ready.fingerprint[:12]}."
    )


@models.command("list")
def list_models(as_json: AsJson = False) -> None:
    """List the prepared models."""
    from ovbatch.terminal.tables import table
    from ovbatch_core.settings import read_settings
    from ovbatch_worker.models.cache import list_prepared

    cached = list_prepared(read_settings().model_cache)
    if as_json:
        fields = ("kind", "architecture", "precision", "fingerprint", "max_length", "parameter_count")
        entries = [
            {"model": entry.source, "base": entry.base, "disk_bytes": entry.disk_bytes, "is_current": entry.is_current}
            | {name: getattr(entry.model, name) for name in fields}
            for entry in cached
        ]
        typer.echo(json.dumps(entries, indent=2))
        return
    rows = [
        (
            entry.source
            + (f" on {entry.base}" if entry.base else "")
            + ("" if entry.is_current else " (an earlier version)"),
            entry.model.kind,
            entry.model.precision,
            entry.model.fingerprint[:12],
            f"{entry.disk_bytes / 1e6:,.0f} MB",
        )
        for entry in cached
    ]
    typer.echo(
        table([("MODEL", "KIND", "PRECISION", "FINGERPRINT", "SIZE"), *rows]) if rows else "No model is prepared."
    )


@models.command()
def remove(model: Model) -> None:
    """Remove every prepared version of a model. Its folder, or its download, stays."""
    from ovbatch_core.settings import read_settings
    from ovbatch_worker.models.cache import remove_prepared

    typer.echo(f"Removed {model}, which frees {remove_prepared(model, read_settings().model_cache) / 1e6:,.0f} MB.")


@models.command()
@with_groups
def check(model: Model, precision: PrecisionFlag, source: SourceFlags, device: DeviceFlags) -> None:
    """Measure what a precision costs in accuracy and gains in speed on this machine, against `exact`.

    \b
    ovbatch models check HuggingFaceTB/SmolLM2-135M-Instruct --precision int8
    """
    from ovbatch.terminal.tables import indented
    from ovbatch_core.settings import read_settings
    from ovbatch_worker.engines.accuracy import take_sample
    from ovbatch_worker.engines.draft import fastest_precision
    from ovbatch_worker.engines.loader import ModelEngines
    from ovbatch_worker.models.cache import prepare

    cache, chosen = read_settings().model_cache, device.to_device()
    chosen.check_present()
    if precision == "auto":
        if not (draft := read_settings().draft_precision or fastest_precision(chosen)):
            typer.echo(f"{chosen.name} has nothing faster than float32 here, so --precision auto is exact.")
            return
        precision = draft
    other, exact = (prepare(model, cache, precision=each, **vars(source)) for each in (precision, "exact"))
    expected, sample = (take_sample(ModelEngines(each, chosen), _CHECK_REPEATS) for each in (exact, other))
    drift = sample.drift_from(expected)
    work, measure = {
        "language": ("scoring", f"logprob, over {len(drift):,} tokens"),
        "embedding": ("embedding", f"1 - cosine, over {len(drift)} texts"),
        "classifier": ("classifying", f"logit, over {len(drift):,} logits"),
    }[exact.kind]
    typer.echo(f"{model} at {precision} against exact, on {chosen.name}")
    lines = [
        ("arithmetic", chosen.arithmetic(precision)),
        ("drift", f"mean {drift.mean():.2g}, largest {drift.max():.2g} ({measure})"),
        ("speed", f"{expected.seconds / sample.seconds:.2f} times that of exact ({work}, one run each)"),
    ]
    typer.echo(indented(lines))
