"""The command that starts the REST API."""

import logging
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

import typer

from ovbatch.options.groups import with_groups
from ovbatch.options.worker import DeviceFlags, ServedFlags
from ovbatch_core.errors import UsageError
from ovbatch_core.logs import start_logging

if TYPE_CHECKING:
    from ovbatch_api.services.models import Alias

log = logging.getLogger(__name__)
app = typer.Typer()


@app.command()
@with_groups
def serve(
    served: ServedFlags,
    device: DeviceFlags,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs OVBATCH_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    alias: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN=MODEL", help="Answer to other names, such as 'gpt-4o*', with MODEL. Repeatable."),
    ] = None,
) -> None:
    """Serve OpenAI's APIs, Batch included, and a status page.

    With no broker, the server runs its models itself. With a broker, `ovbatch worker` runs them, and --model makes the
    server accept that model's batches even while it has no worker.

    \b
    ovbatch serve --model HuggingFaceTB/SmolLM2-135M-Instruct
    ovbatch serve --model small=./checkpoint --alias 'gpt-4o*=small'
    """
    from ovbatch_api.server import HttpServer, listen, url_of
    from ovbatch_api.services.models import Served
    from ovbatch_api.state import AppState
    from ovbatch_core.backend import Backend
    from ovbatch_core.settings import read_settings

    start_logging(is_service=True)
    settings, choices = read_settings(), served.choices()
    names = [name for name, _, _ in choices]
    declared = [Served(name, precision) for name, _, precision in choices]
    aliases = [_alias(text, names) for text in alias or ()]
    with Backend(settings) as backend, ExitStack() as stack:
        listener = stack.enter_context(listen(host, port, settings, has_keys=bool(backend.teams.all_keys())))
        server = HttpServer(AppState(backend, declared, aliases))
        if choices and not backend.broker:
            from ovbatch_worker.process.main import prepare_worker, serve_in_background

            config = stack.enter_context(prepare_worker(backend, choices, device.to_device(), **vars(served.source)))
            stack.enter_context(serve_in_background(backend, config, on_exit=server.stop))
        elif device != DeviceFlags():
            log.warning("This server runs no model, so --device, --threads and --cache-gb belong to the workers.")
        models = ", ".join(dict.fromkeys(names)) or "the workers' models"
        log.info("Serving %s at %s/v1, with a status page at %s", models, url_of(listener), url_of(listener))
        server.run(listener)


def _alias(text: str, models: list[str]) -> "Alias":
    from ovbatch_api.services.models import Alias

    pattern, _, model = text.partition("=")
    if not pattern or not model:
        raise UsageError(f"--alias {text!r} must be PATTERN=MODEL")
    if models and model not in models:
        raise UsageError(f"--alias {text!r} must end in one of the names that --model gives: {', '.join(models)}")
    return Alias(pattern, model)
