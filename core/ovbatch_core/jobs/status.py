"""Which workers can run a job, what they do for it, and why it waits."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from ovbatch_core.domain.jobs import Job, Status
from ovbatch_core.domain.workers import Registration, WorkerStatus

_Description = TypeVar("_Description")


class StatusCache(Generic[_Description]):
    """For polls, since a status lists every worker. A change to the job's own row shows at once, and any other soon."""

    def __init__(self, describe: Callable[[Job], _Description], fresh_seconds: float) -> None:
        self._describe = describe
        self._fresh_seconds = fresh_seconds
        self._entries: dict[str, tuple[Job, _Description]] = {}
        self._stale_at = 0.0

    def of(self, job: Job) -> _Description:
        if time.monotonic() > self._stale_at:
            self._entries, self._stale_at = {}, time.monotonic() + self._fresh_seconds
        entry = self._entries.get(job.id)
        if entry is None or entry[0] != job:
            entry = self._entries[job.id] = job, self._describe(job)
        return entry[1]


def served_fingerprints(job: Job, workers: Sequence[WorkerStatus]) -> set[str]:
    """The versions of the job's model on the living workers that take any job."""
    alive = (worker.registration for worker in workers if worker.is_alive and worker.registration.job_id is None)
    return {each.fingerprint for each in alive if _serves(each, job) and each.fingerprint}


def has_able_worker(job: Job, workers: Sequence[WorkerStatus]) -> bool:
    """Whether a worker that takes any job is healthy, and has the model that this one began on."""
    healthy = [worker for worker in workers if worker.registration.problem is None]
    fingerprints = served_fingerprints(job, healthy)
    return bool(fingerprints) and can_go_on(job, fingerprints)


def can_go_on(job: Job, fingerprints: set[str]) -> bool:
    """Whether the model may still be the one that the job began on. No job mixes two models' answers."""
    return job.fingerprint is None or not fingerprints or job.fingerprint in fingerprints


def waiting_reason(job: Job, workers: Sequence[WorkerStatus]) -> str | None:
    """None while some worker is able to run the job."""
    if job.status is not Status.IN_PROGRESS:
        return None
    open_to_job = [worker for worker in workers if worker.registration.job_id in (None, job.id)]
    alive = [worker.registration for worker in open_to_job if worker.is_alive and worker.registration.fingerprint]
    serving = [registration for registration in alive if _serves(registration, job)]
    matching = [registration for registration in serving if job.fingerprint in (None, registration.fingerprint)]
    if any(registration.problem is None for registration in matching):
        return None
    if serving and not matching:
        theirs = _listed((registration.fingerprint or "")[:12] for registration in serving)
        return (
            f"the job began on the model with fingerprint {(job.fingerprint or '')[:12]} and the workers have "
            f"{theirs}; start a worker on the earlier files, or submit the job again"
        )
    for worker in open_to_job:
        if _serves(worker.registration, job) and worker.registration.problem:
            return f"the worker {worker.registration.id} cannot run {job.model}: {worker.registration.problem}"
    return _unserved(job, alive)


def activity(job: Job, workers: Sequence[WorkerStatus]) -> str | None:
    """What the workers do for a job that they are able to run."""
    if job.status is not Status.IN_PROGRESS:
        return None
    serving = [worker for worker in workers if _serves(worker.registration, job)]
    if holders := [worker for worker in serving if job.id in worker.rows_held]:
        rows = sum(worker.rows_held[job.id] for worker in holders)
        problems = [f"; {worker.registration.id} {problem}" for worker in holders if (problem := _problem(worker))]
        return f"{rows:,} rows are in flight on {len(holders)} worker{'s' * (len(holders) > 1)}" + "".join(problems)
    if others := [other for worker in serving for other in worker.rows_held]:
        return f"it waits its turn, while its workers run {_listed(others)}"
    return "its workers are idle; if that lasts, run `ovbatch doctor` beside one of them"


def _problem(worker: WorkerStatus) -> str | None:
    if not worker.is_alive:
        return "is silent, and others take its rows when its lease ends"
    return worker.registration.problem and f"is stuck: {worker.registration.problem}"


def _unserved(job: Job, alive: Sequence[Registration]) -> str:
    model = job.model or ""
    names = (
        f"{one.model} at {one.precision}" if one.model == model else _name(one.model, one.precision) for one in alive
    )
    served = f" (served: {_listed(names)})" if alive else ""
    lack = f"no worker serves {_name(model, job.precision)}{served}"
    if model not in (one.model for one in alive) and any(_base_name(one.model) == _base_name(model) for one in alive):
        return f"{lack}; names must match exactly, so submit it again under a served one"
    flag = "" if job.precision == "exact" else f" --precision {job.precision}"
    return f"{lack}; start one with: ovbatch worker --model {model}{flag}"


def _base_name(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2].casefold()


def _serves(registration: Registration, job: Job) -> bool:
    return (registration.model, registration.precision) == (job.model, job.precision)


def _name(model: str, precision: str) -> str:
    return model if precision == "exact" else f"{model} at {precision}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(set(names)))
