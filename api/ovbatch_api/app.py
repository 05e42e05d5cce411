"""The application: its routes, error handlers and middleware."""

import mimetypes
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from prometheus_client import CollectorRegistry

from ovbatch_api.download_slots import DownloadSlots
from ovbatch_api.errors import ErrorReply, handle_errors
from ovbatch_api.metrics import ClusterState, UsageByKey
from ovbatch_api.middleware.metrics import RequestTimer
from ovbatch_api.middleware.paths import CanonicalPaths
from ovbatch_api.middleware.security import SecurityMiddleware
from ovbatch_api.middleware.timeouts import BodyTimeout
from ovbatch_api.routes import batches, files, inference, jobs, models, status
from ovbatch_api.state import AppState


def create_app(state: AppState) -> FastAPI:
    app = FastAPIOffline(
        title="ovbatch",
        version=version("ovbatch"),
        description="OpenAI's Files, Batches, completions, chat, Responses and embeddings, on OpenVINO.",
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": {"model": ErrorReply, "description": "A failure"}},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.ovbatch = state
    app.state.download_slots = DownloadSlots()
    app.state.metrics = CollectorRegistry()
    app.state.metrics.register(ClusterState(state))
    app.state.metrics.register(UsageByKey(state.backend))
    for module in (inference, models, files, batches, jobs, status):
        app.include_router(module.router)
    # Windows' registry often calls it plain text, which a browser will not run.
    mimetypes.add_type("text/javascript", ".js")
    app.mount("/page", StaticFiles(directory=status.PAGE_FOLDER))
    handle_errors(app)
    # The last one added is the first that a request meets.
    app.add_middleware(BodyTimeout, seconds=state.backend.settings.client_timeout_seconds)
    app.add_middleware(SecurityMiddleware, backend=state.backend)
    app.add_middleware(RequestTimer, registry=app.state.metrics)
    app.add_middleware(CanonicalPaths)
    return app
