"""The command that starts the REST API."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from ovbatch.options.groups import with_groups
from ovbatch.options.job import DeviceFlags
from ovbatch.options.worker import ServedFlags
from ovbatch_core.errors import UsageError
from ovbatch_core.logs import start_logging

if TYPE_CHECKING:
    from ovbatch_api.services.models import Alias
    from ovbatch_core.backend import Backend
    from ovbatch_worker.process.config import WorkerConfig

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
    """Serve OpenAI's Batch API, completions, chat and embeddings, and a status page.

    With no broker it also runs its models. With one, `ovbatch worker` does, and --model only names a model
    whose batches are taken even while it has no worker.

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
    declared = [Served(choice.name, choice.precision) for choice in choices]
    aliases = [_alias(text, [choice.name for choice in choices]) for text in alias or ()]
    with listen(host, port, settings) as listener, Backend(settings) as backend, ExitStack() as own_worker:
        server = HttpServer(AppState(backend, declared, aliases))
        if choices and not backend.broker:
            from ovbatch_worker.process.config import worker_config
            from ovbatch_worker.process.main import prepare_to_serve

            models = prepare_to_serve(backend, choices, device.chosen())
            config = own_worker.enter_context(worker_config(settings, models, device.chosen()))
            own_worker.enter_context(_working(backend, config, on_failure=server.stop))
        elif device != DeviceFlags():
            log.warning("This server runs no model, so --device, --threads and --cache-gb belong to the workers.")
        names = ", ".join(dict.fromkeys(choice.name for choice in choices)) or "the workers' models"
        log.info("Serving %s at %s/v1, with a status page at %s", names, url_of(listener), url_of(listener))
        server.run(listener)


def _alias(text: str, models: list[str]) -> "Alias":
    from ovbatch_api.services.models import Alias

    pattern, _, model = text.partition("=")
    if not pattern or not model:
        raise UsageError(f"--alias {text!r} must be PATTERN=MODEL")
    if models and model not in models:
        raise UsageError(f"--alias {text!r} must end in one of the names that --model gives: {', '.join(models)}")
    return Alias(pattern, model)


@contextmanager
def _working(backend: "Backend", config: "WorkerConfig", on_failure: Callable[[], None]) -> Iterator[None]:
    """A worker beside the server, supervised from a thread. What ends it early is raised on leaving."""
    from concurrent.futures import ThreadPoolExecutor
    from threading import Event

    from ovbatch_worker.process.supervisor import GRACE_SECONDS, LocalWorker

    finished = Event()

    def supervise() -> None:
        while not finished.is_set():
            worker.tick()

    with ThreadPoolExecutor(1) as thread, LocalWorker(backend, config, grace_seconds=GRACE_SECONDS) as worker:
        worker.tick()  # it registers the worker, so that the first request finds it
        supervision = thread.submit(supervise)
        supervision.add_done_callback(lambda _: on_failure())
        try:
            yield
        finally:
            finished.set()
            supervision.result()
