"""The command that runs lm-evaluation-harness."""

from importlib.util import find_spec
from typing import Annotated

import typer

from ovbatch.commands.exit_codes import ExitCode
from ovbatch.options.groups import with_groups
from ovbatch.options.job import PrecisionFlag
from ovbatch.options.worker import DeviceFlags
from ovbatch_core.errors import UsageError

app = typer.Typer()


@app.command("eval", context_settings={"ignore_unknown_options": True})
@with_groups
def evaluate(
    model: Annotated[
        str, typer.Option("--model", "-m", help="A Hugging Face id, a folder, or a worker's name for one.")
    ],
    device: DeviceFlags,
    precision: PrecisionFlag = "exact",
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="--tasks T [HARNESS OPTIONS]", help="As `lm-eval run --help` lists them."),
    ] = None,
) -> None:
    """Evaluate a model with lm-evaluation-harness.

    \b
    ovbatch eval -m HuggingFaceTB/SmolLM2-135M-Instruct --tasks arc_easy,piqa
    ovbatch eval -m ./checkpoint --tasks gsm8k --apply_chat_template -o results

    Every argument that is not listed here goes to the harness. If the command is interrupted, run it again to resume.
    """
    if find_spec("lm_eval") is None:
        raise UsageError("this command needs lm-evaluation-harness; install it with: pip install 'ovbatch[eval]'")
    from ovbatch.harness.command_line import run_harness

    defaults = {"precision": "exact", **vars(DeviceFlags())}
    flags = {name: value for name, value in {"precision": precision, **vars(device)}.items() if value != defaults[name]}
    try:
        run_harness({"pretrained": model, **flags}, arguments or [])
    except KeyboardInterrupt:
        typer.echo("Interrupted. Finished rows are kept; run the same command to resume.", err=True)
        raise typer.Exit(ExitCode.INTERRUPTED) from None
