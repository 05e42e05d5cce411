"""A job as OpenAI's batch object, with our own fields added. It is all that a client knows of a job."""

from typing import Any, Literal

from pydantic import BaseModel

from ovbatch_core.constants import Precision
from ovbatch_core.domain.auto import AutoCounts
from ovbatch_core.domain.batch_requests import BatchParams, result_file_ids
from ovbatch_core.domain.jobs import Job, Status
from ovbatch_core.protocol.grading.metrics import GroupMetrics, Metrics, group_metrics, metrics_of
from ovbatch_core.protocol.openai.endpoints import (
    CHAT,
    CLASSIFY,
    COMPLETIONS,
    EMBEDDINGS,
    ENDPOINTS,
    RERANK,
    RESPONSES,
    SCORE,
)
from ovbatch_core.protocol.tools import TOOLS


class RequestCounts(BaseModel):
    total: int
    completed: int
    failed: int


class InputDetails(BaseModel):
    cached_tokens: int


class OutputDetails(BaseModel):
    reasoning_tokens: int = 0


class Usage(BaseModel):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails = OutputDetails()
    total_tokens: int


class BatchError(BaseModel):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class BatchErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[BatchError]


class OpenAIBatch(BaseModel):
    id: str
    object: Literal["batch"] = "batch"
    endpoint: str
    input_file_id: str
    completion_window: str = "24h"
    model: str | None
    status: Status
    errors: BatchErrors | None
    created_at: int
    in_progress_at: int | None
    cancelling_at: int | None
    completed_at: int | None = None
    cancelled_at: int | None = None
    failed_at: int | None = None
    finalizing_at: int | None = None
    expires_at: int | None = None
    expired_at: int | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    metadata: dict[str, str] | None = None
    request_counts: RequestCounts
    usage: Usage


class Batch(Metrics, OpenAIBatch):
    input_name: str
    precision: Precision
    auto: AutoCounts | None = None  # only at that precision
    fingerprint: str | None
    priority: int
    computed_tokens: int
    computed_tokens_is_estimate: bool
    truncated_rows: int
    reused_rows: int
    repeated_rows: int
    failures: dict[str, int]
    group_by: str | None = None
    groups: dict[str, GroupMetrics] = {}
    waiting_reason: str | None
    activity: str | None = None
    has_unread_input: bool = False  # the total and the progress are then of the rows that have been read
    table: str | None = None  # that the workers load the results into
    progress: float
    seconds_left: float | None = None

    @classmethod
    def of(cls, job: Job, waiting_reason: str | None = None, *, params: BatchParams | None = None) -> "Batch":
        counts = job.counts
        batch = cls(
            id=job.id,
            endpoint=_endpoint(job),
            input_file_id=job.input_name,
            model=job.model,
            status=job.status,
            errors=_errors(job),
            created_at=int(job.created_at),
            in_progress_at=_whole(job.published_at),
            cancelling_at=_whole(job.cancelling_at),
            request_counts=RequestCounts(total=job.total, completed=counts.succeeded, failed=counts.failed),
            usage=Usage(
                input_tokens=counts.prompt_tokens,
                input_tokens_details=InputDetails(cached_tokens=counts.shared_tokens),
                output_tokens=counts.completion_tokens,
                total_tokens=counts.prompt_tokens + counts.completion_tokens,
            ),
            input_name=job.input_name,
            precision=job.precision,
            auto=counts.auto if job.precision == "auto" else None,
            fingerprint=job.fingerprint,
            priority=job.priority,
            computed_tokens=counts.computed_tokens,
            computed_tokens_is_estimate=counts.estimated_tokens > 0,
            truncated_rows=counts.truncated,
            reused_rows=counts.reused,
            repeated_rows=counts.repeated,
            **dict(metrics_of(job, counts)),
            group_by=job.options.group_by,
            groups=group_metrics(job),
            failures=dict(counts.failures.most_common()),
            waiting_reason=waiting_reason,
            has_unread_input=job.has_unread_input,
            table=job.destination.name if job.destination else None,
            progress=counts.finished / job.total if job.total else 0,
        )
        return batch.model_copy(update=(_from_params(params) if params else {}) | _ending(job, params))

    @property
    def finished_rows(self) -> int:
        return self.request_counts.completed + self.request_counts.failed


def _errors(job: Job) -> BatchErrors | None:
    causes = {"job_failed": job.error, "load_failed": job.load_error if job.load_due_at is None else None}
    errors = [BatchError(code=code, message=message) for code, message in causes.items() if message]
    return BatchErrors(data=errors) if errors else None


def _from_params(params: BatchParams) -> dict[str, Any]:
    faults = [BatchError(code=fault.code, message=fault.message, line=fault.line) for fault in params.faults]
    return {
        "input_file_id": params.input_file_id,
        "completion_window": params.completion_window,
        "metadata": params.metadata,
        "expires_at": _whole(params.expires_at),
        **({"endpoint": params.endpoint} if params.endpoint else {}),
        **({"errors": BatchErrors(data=faults)} if faults else {}),
    }


def _ending(job: Job, params: BatchParams | None) -> dict[str, Any]:
    if not job.status.is_final:
        return {}
    status = Status.EXPIRED if params and params.has_expired(job) else job.status
    ended_at = _whole(job.ended_at)
    if status is Status.COMPLETED and job.load_due_at is not None:
        return {"status": Status.FINALIZING, "finalizing_at": ended_at, "waiting_reason": job.load_error}
    return {
        "status": status,
        f"{status.value}_at": ended_at,
        # Results are final as they are recorded, so finalizing takes no time.
        "finalizing_at": ended_at if status is Status.COMPLETED else None,
        **{f"{part}_file_id": file_id for part, file_id in result_file_ids(job, params).items()},
    }


def _endpoint(job: Job) -> str:
    """The object names one endpoint, so a job that mixes kinds gets the most general."""
    kinds = tuple(kind for kind in job.kinds if kind != TOOLS)
    if job.embedding_width and kinds not in ((CHAT.kind,), (RESPONSES.kind,)):
        return EMBEDDINGS.url
    if job.kinds != (SCORE.kind,) and {"document", RERANK.kind, SCORE.kind}.intersection(job.kinds):
        return RERANK.url
    if job.options.classifier and "text" in job.kinds:
        return CLASSIFY.url
    return next((url for url, endpoint in ENDPOINTS.items() if kinds == (endpoint.kind,)), COMPLETIONS.url)


def _whole(seconds: float | None) -> int | None:
    return None if seconds is None else int(seconds)
