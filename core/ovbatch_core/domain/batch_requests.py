"""What OpenAI's Batch API adds to a job: the parameters of its create call, and its files."""

from dataclasses import dataclass
from typing import Literal

from ovbatch_core.constants import Precision
from ovbatch_core.domain.jobs import Job, Status
from ovbatch_core.domain.rows import Fault

ResultPart = Literal["output", "error"]


@dataclass(frozen=True, kw_only=True)
class BatchParams:
    input_file_id: str
    endpoint: str | None
    completion_window: str
    metadata: dict[str, str] | None
    strict: bool
    model: str | None  # as the caller named it, which may be by an alias
    precision: Precision | None
    output_lifetime: int | None  # in seconds
    idempotency_key: str | None
    request_digest: str  # tells a repeated call from another one with the same key
    expires_at: float | None = None
    validations: int = 0  # how often a server has begun to read the input
    faults: tuple[Fault, ...] = ()  # why the input was refused

    def has_expired(self, job: Job) -> bool:
        """To the database and the workers, expiry is a cancel that came at the end of the window."""
        if job.status is not Status.CANCELLED or self.expires_at is None or job.cancelling_at is None:
            return False
        return job.cancelling_at >= self.expires_at


@dataclass(frozen=True)
class StoredFile:
    id: str
    name: str
    job_id: str | None  # set where the content is that job's results
    size: int | None  # results are rendered on demand, so theirs is unknown until the first time
    created_at: float
    expires_at: float | None


def result_file_ids(job: Job, params: BatchParams | None) -> dict[ResultPart, str]:
    """Of a job that has ended. As with OpenAI, a file that would be empty does not exist."""
    expired_rows = job.total - job.counts.finished if params and params.has_expired(job) else 0
    rows: dict[ResultPart, int] = {"output": job.counts.succeeded, "error": job.counts.failed + expired_rows}
    return {part: f"file-{job.id.removeprefix('batch_')}-{part}" for part, count in rows.items() if count}
