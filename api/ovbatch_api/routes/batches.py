"""OpenAI's Batch API, and what ovbatch adds to it: retry, delete, and results in any format at any time."""

import hashlib
from typing import Annotated, Any, Literal, TypeAlias

from fastapi import APIRouter, Header, Query, Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ovbatch_api.download_slots import DOWNLOAD_SLOT
from ovbatch_api.parsing.json_body import JsonBody, described_by
from ovbatch_api.routes.schemas import Deleted, Page
from ovbatch_api.services.downloads import Format, attachment, rendered
from ovbatch_api.state import State
from ovbatch_core.constants import MAX_PRIORITY, GoldForm, Precision, Side
from ovbatch_core.domain.batch_requests import BatchParams
from ovbatch_core.domain.jobs import JobOptions, NewJob, Status
from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.domain.teams import OPERATOR
from ovbatch_core.errors import UsageError
from ovbatch_core.protocol import fields
from ovbatch_core.protocol.arguments import parse_arguments
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_core.protocol.openai.endpoints import ENDPOINTS, find_endpoint
from ovbatch_core.protocol.sampling import check_defaults
from ovbatch_core.protocol.submit import check_options, for_input
from ovbatch_core.readers import READERS
from ovbatch_core.readers.mapping.columns import Columns

router = APIRouter(tags=["batches"])

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_Endpoint: TypeAlias = Literal[tuple(ENDPOINTS)]  # type: ignore[valid-type]
_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class Lifetime(BaseModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1, le=10**9)


class JobArguments(ReadOptions):
    """The flags of `ovbatch run`, as `parse_arguments` takes them."""

    format: Literal[tuple(READERS)] | None = None  # type: ignore[valid-type]
    prefix: str | None = None
    prompt_name: str | None = None
    chunk: int | None = None
    overlap: int = 0
    stable_chunks: bool = False
    reuse: str | None = None
    question: str | None = None
    labels: list[Any] | dict[str, str | None] | None = Field(None, description="Or each label with its description.")
    questions: list[dict[str, Any]] | None = None
    calibrate: bool = False
    gold_as: GoldForm | None = None
    match: str | None = None
    flatten: bool = False

    def given_arguments(self) -> dict[str, Any]:
        return self.model_dump(include=set(JobArguments.model_fields), exclude_defaults=True)


class BatchRequest(JobArguments):
    model_config = ConfigDict(extra="forbid")

    input_file_id: str
    endpoint: (
        Annotated[_Endpoint, BeforeValidator(lambda url: endpoint.url if (endpoint := find_endpoint(url)) else url)]
        | None
    ) = None
    completion_window: str = Field("24h", pattern=r"^[1-9][0-9]{0,5}[smhd]$")
    metadata: _Metadata | None = Field(None, max_length=16)
    output_expires_after: Lifetime | None = None

    model: str | None = Field(None, description="Overrides the rows' own.")
    precision: Precision | None = Field(None, description="By default, the best that is served.")
    priority: int = Field(0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    strict: bool = Field(True, description="Whether a malformed line fails the batch, or only its row.")
    defaults: dict[str, Any] = Field({}, description="Request options for the rows that do not give them.")
    truncate: Side | None = None

    def digest(self) -> str:
        """Without the arguments that were not given, so that a new one leaves the stored digests valid."""
        absent = JobArguments.model_fields.keys() - self.given_arguments().keys()
        return hashlib.sha256(self.model_dump_json(exclude=absent).encode()).hexdigest()

    def job_options(self) -> JobOptions:
        check_defaults(self.defaults)
        options, reading = parse_arguments(self.defaults | self.given_arguments() | {"truncate": self.truncate})
        check_options(options)
        Columns(reading)  # refuses a bad template
        return for_input(options, reading).model_copy(update={"reading": reading})


class RetryRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    overrides: dict[str, Any] = Field({}, description="Request options to put above the rows' own.")


@router.post("/v1/batches", openapi_extra=described_by(BatchRequest))
def create_batch(
    body: JsonBody, server: State, idempotency_key: Annotated[str | None, Header(max_length=255)] = None
) -> Batch:
    """The batch is `validating` until its input has been read."""
    asked, key, team = fields.validated(BatchRequest, body), idempotency_key or None, server.backend.team
    if key and team != OPERATOR:
        key = f"{team}\n{key}"  # no header holds a line break, so two teams never share one
    digest = asked.digest()
    if earlier := server.ingester.find_repeated(key, digest):
        return server.jobs.status(earlier)
    options = asked.job_options()
    file = server.uploads.get(asked.input_file_id)
    served = server.served_models().find(asked.model, asked.precision) if asked.model else None
    new = NewJob(
        input_name=file.name,
        model=served.model if served else None,
        precision=served.precision if served else asked.precision or "exact",
        options=options,
        priority=asked.priority,
        team=team,
    )
    server.quota.admit(new)
    params = BatchParams(
        input_file_id=file.id,
        endpoint=asked.endpoint,
        completion_window=asked.completion_window,
        metadata=asked.metadata,
        strict=asked.strict,
        model=asked.model,
        precision=asked.precision,
        output_lifetime=asked.output_expires_after.seconds if asked.output_expires_after else None,
        idempotency_key=key,
        request_digest=digest,
    )
    window = int(asked.completion_window[:-1]) * _UNIT_SECONDS[asked.completion_window[-1]]
    batch = server.jobs.status(server.ingester.enqueue(new, params, window))
    server.ingester.wake_event.set()
    return batch


@router.get("/v1/batches")
def list_batches(
    server: State, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> Page[Batch]:
    """Newest first, those of the command line included."""
    batches, has_more = server.job_list.page(limit, after=after)
    return Page[Batch].of(batches, has_more=has_more)


@router.get("/v1/batches/{batch_id}", response_model=Batch)
def retrieve_batch(batch_id: str, server: State) -> Response:
    return Response(server.status_cache.of(server.jobs.get(batch_id)), media_type="application/json")


@router.post("/v1/batches/{batch_id}/cancel")
def cancel_batch(batch_id: str, server: State) -> Batch:
    """The finished rows are kept."""
    return server.jobs.cancel(batch_id)


@router.post("/v1/batches/{batch_id}/retry", openapi_extra=described_by(RetryRequest))
def retry_batch(batch_id: str, body: JsonBody, server: State) -> Batch:
    """Run the failed, unfinished and lost rows of a batch that has ended."""
    if (job := server.jobs.get(batch_id)).status.is_final:
        server.quota.admit_rows(job.total - job.counts.succeeded, job.priority)
    return server.jobs.retry(batch_id, fields.validated(RetryRequest, body).overrides)


@router.delete("/v1/batches/{batch_id}")
def delete_batch(batch_id: str, server: State) -> Deleted:
    """Delete a batch with its rows and results. One that runs is stopped."""
    server.jobs.delete(batch_id)
    return Deleted(id=batch_id, object="batch")


@router.get("/v1/batches/{batch_id}/results", response_class=Response, dependencies=[DOWNLOAD_SLOT])
def download_results(
    batch_id: str, server: State, format: Format = "jsonl", partial: bool = False, changed_only: bool = False
) -> Response:
    """One result for each row, failed ones included, in input order."""
    job = server.jobs.get(batch_id)
    if job.status is not Status.COMPLETED and not partial:
        done = f"{job.counts.finished:,} of {job.total:,} rows done"
        raise UsageError(f"{batch_id} is {job.status.value}, with {done}; add partial=true for those rows")
    return attachment(rendered(server.jobs.export(job.id, changed_only=changed_only), format), f"{job.id}.{format}")
