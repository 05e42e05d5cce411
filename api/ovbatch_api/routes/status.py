"""The status page, the page of a job, the health checks and the metrics."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse, HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel

from ovbatch_api.metrics import UsageByKey
from ovbatch_api.services.job_list import StatusFilter
from ovbatch_api.state import State
from ovbatch_core.domain.teams import OPERATOR
from ovbatch_core.domain.workers import WorkerStatus
from ovbatch_core.errors import NotFoundError, UnavailableError
from ovbatch_core.protocol.openai.batch import Batch

log = logging.getLogger(__name__)
router = APIRouter(tags=["status"])

PAGE_FOLDER = Path(__file__).parent.parent / "page"
_PERIODS = 40


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Overview(BaseModel):
    batches: list[Batch]
    has_more: bool
    workers: list[WorkerStatus]
    rows_per_second: list[float]


@router.get("/", response_class=HTMLResponse)
async def status_page() -> Response:
    return FileResponse(PAGE_FOLDER / "index.html")


@router.get("/jobs/{job_id}", response_class=HTMLResponse)
def job_page(job_id: str, server: State) -> Response:
    try:
        server.jobs.get(job_id)
    except NotFoundError:  # the page says so, and links to the list
        return HTMLResponse((PAGE_FOLDER / "job.html").read_bytes(), 404)
    return FileResponse(PAGE_FOLDER / "job.html")


@router.get("/overview")
def overview(
    server: State,
    minutes: Annotated[int, Query(ge=1, le=10_080)] = 10,
    limit: Annotated[int, Query(ge=1, le=1000)] = 25,
    after: str | None = None,
    search: Annotated[str, Query(max_length=255)] = "",
    status: StatusFilter = "",
    job: Annotated[Sequence[str], Query(max_length=100, description="Only these, as found by an earlier search.")] = (),
) -> Overview:
    """All that the status page shows."""
    batches, has_more = server.job_list.page(limit, after=after, search=search.strip(), status=status, ids=job)
    return Overview(
        batches=batches,
        has_more=has_more,
        workers=server.jobs.workers(),
        rows_per_second=server.jobs.rows_per_second(minutes * 60, _PERIODS),
    )


@router.get("/healthz")
async def health() -> Health:
    """The process answers."""
    return Health()


@router.get("/readyz")
def readiness(server: State) -> Health:
    """The database and the storage answer too. A batch can be taken without the broker or a worker."""
    try:
        server.jobs.check_backend()
    except UnavailableError as error:
        log.warning("not ready: %s", error)
        # This route needs no key, so it does not say where they are.
        raise UnavailableError("the database or the storage is out of order; see the server's log") from None
    return Health()


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(request: Request, server: State) -> Response:
    """In Prometheus's text format. A team's key gets only its own usage."""
    collector = request.app.state.metrics if server.backend.team == OPERATOR else UsageByKey(server.backend)
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)
