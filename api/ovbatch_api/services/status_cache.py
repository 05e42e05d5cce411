"""Answers status polls cheaply, since each one takes processor time from a worker on the same machine."""

import time

from ovbatch_core.domain.jobs import Job
from ovbatch_core.jobs.service import JobService

# How old a batch's time left and its reason for waiting may be.
_FRESH_SECONDS = 0.5


class StatusCache:
    """The job's own row is read every time, so no poll misses a change. While it is unchanged, so is the JSON."""

    def __init__(self, jobs: JobService) -> None:
        self._jobs = jobs
        self._answers: dict[str, tuple[Job, str]] = {}
        self._stale_at = 0.0

    def batch_as_json(self, job_id: str) -> str:
        job = self._jobs.get(job_id)
        if time.monotonic() > self._stale_at:
            self._answers, self._stale_at = {}, time.monotonic() + _FRESH_SECONDS
        cached_job, text = self._answers.get(job_id, (None, ""))
        if cached_job != job:
            text = self._jobs.describe([job])[0].model_dump_json()
            self._answers[job_id] = (job, text)
        return text
