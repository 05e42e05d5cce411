"""Answers status polls cheaply, since each one takes processor time from a worker on the same machine."""

import time
from dataclasses import dataclass

from ovbatch_core.domain.jobs import Job
from ovbatch_core.jobs.service import JobService

# How old a batch's time left and its reason for waiting may be.
_FRESH_SECONDS = 0.5


@dataclass(frozen=True)
class _Answer:
    job: Job
    text: str


class StatusCache:
    """The job's own row is read every time, so no poll misses a change. Only what surrounds it is reused."""

    def __init__(self, jobs: JobService) -> None:
        self._jobs = jobs
        self._answers: dict[str, _Answer] = {}
        self._stale_at = 0.0

    def batch_as_json(self, job_id: str) -> str:
        job = self._jobs.backend.jobs.get(job_id)
        if time.monotonic() > self._stale_at:
            self._answers, self._stale_at = {}, time.monotonic() + _FRESH_SECONDS
        answer = self._answers.get(job_id)
        if answer is None or answer.job != job:
            answer = self._answers[job_id] = _Answer(job, self._jobs.describe([job])[0].model_dump_json())
        return answer.text
