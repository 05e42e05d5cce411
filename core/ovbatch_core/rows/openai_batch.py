"""A job as OpenAI's batch object, with our own fields added."""

from ovbatch_core.jobs import Job, Status
from ovbatch_core.rows import Fields
from ovbatch_core.rows.openai_requests import CHAT, COMPLETIONS, EMBEDDINGS


def batch_object(job: Job, waiting_reason: str | None = None) -> Fields:
    tally = job.tally
    errors = [{"code": "job_failed", "message": job.error, "line": None, "param": None}]
    return {
        "id": job.id,
        "object": "batch",
        "endpoint": _endpoint(job),
        "input_file_id": job.input_name,
        "completion_window": "24h",
        "model": job.model,
        "status": job.status.value,
        "errors": {"object": "list", "data": errors} if job.error else None,
        "created_at": int(job.created_at),
        "in_progress_at": _whole(job.published_at),
        "cancelling_at": _whole(job.cancelling_at),
        **{
            f"{status.value}_at": _whole(job.ended_at) if job.status is status else None
            for status in Status
            if status.is_final
        },
        "request_counts": {"total": job.total, "completed": tally.succeeded, "failed": tally.failed},
        "usage": {
            "input_tokens": tally.prompt_tokens,
            "input_tokens_details": {"cached_tokens": tally.shared_tokens},
            "output_tokens": tally.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": tally.prompt_tokens + tally.completion_tokens,
        },
        "precision": job.precision,
        "fingerprint": job.fingerprint,
        "priority": job.priority,
        "computed_tokens": tally.computed_tokens,
        "computed_tokens_is_estimate": tally.estimated_tokens > 0,
        "truncated_rows": tally.truncated,
        "failures": dict(tally.failures.most_common()),
        "waiting_reason": waiting_reason,
    }


def _endpoint(job: Job) -> str:
    """The object names one endpoint, so a job that mixes kinds gets the most general."""
    if job.kinds == ("messages",):
        return CHAT
    return EMBEDDINGS if job.embedding_width or job.kinds == ("input",) else COMPLETIONS


def _whole(seconds: float | None) -> int | None:
    return None if seconds is None else int(seconds)
