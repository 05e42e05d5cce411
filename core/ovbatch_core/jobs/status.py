"""Which workers can run a job, what they do for it, and why one that is in progress makes none."""

from collections.abc import Iterable, Sequence

from ovbatch_core.domain.jobs import Job, Status
from ovbatch_core.domain.workers import Registration, WorkerStatus


def served_fingerprints(job: Job, statuses: Sequence[WorkerStatus]) -> set[str]:
    """The versions of the job's model on the living workers that take any job."""
    alive = (seen.registration for seen in statuses if seen.is_alive and seen.registration.job_id is None)
    return {each.fingerprint for each in alive if _serves(each, job) and each.fingerprint}


def has_able_worker(job: Job, statuses: Sequence[WorkerStatus]) -> bool:
    """Whether a worker that takes any job is well, and has the model that this one began on."""
    well = [seen for seen in statuses if seen.registration.problem is None]
    fingerprints = served_fingerprints(job, well)
    return bool(fingerprints) and can_go_on(job, fingerprints)


def can_go_on(job: Job, fingerprints: set[str]) -> bool:
    """Whether the model may still be the one that the job began on. No job mixes two models' answers."""
    return job.fingerprint is None or not fingerprints or job.fingerprint in fingerprints


def waiting_reason(job: Job, statuses: Sequence[WorkerStatus]) -> str | None:
    """None while some worker is able to run the job."""
    if job.status is not Status.IN_PROGRESS:
        return None
    open_to_job = [seen for seen in statuses if seen.registration.job_id in (None, job.id)]
    alive = [seen.registration for seen in open_to_job if seen.is_alive and seen.registration.fingerprint]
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
    for seen in open_to_job:
        if _serves(seen.registration, job) and seen.registration.problem:
            return f"the worker {seen.registration.id} cannot run {job.model}: {seen.registration.problem}"
    return _unserved(job, alive)


def activity(job: Job, statuses: Sequence[WorkerStatus]) -> str | None:
    """What the workers do for a job that they are able to run."""
    if job.status is not Status.IN_PROGRESS:
        return None
    serving = [seen for seen in statuses if _serves(seen.registration, job)]
    if holders := [seen for seen in serving if job.id in seen.rows_held]:
        rows = sum(seen.rows_held[job.id] for seen in holders)
        troubles = [f"; {seen.registration.id} {trouble}" for seen in holders if (trouble := _trouble(seen))]
        return f"{rows:,} rows are in flight on {len(holders)} worker{'s' * (len(holders) > 1)}" + "".join(troubles)
    if others := [other for seen in serving for other in seen.rows_held]:
        return f"it waits its turn, while its workers run {_listed(others)}"
    return "its workers are idle; if that lasts, run `ovbatch doctor` beside one of them"


def _trouble(seen: WorkerStatus) -> str | None:
    if not seen.is_alive:
        return "is silent, and others take its rows when its lease ends"
    return seen.registration.problem and f"is stuck: {seen.registration.problem}"


def _unserved(job: Job, alive: Sequence[Registration]) -> str:
    model = job.model or ""
    names = (
        f"{one.model} at {one.precision}" if one.model == model else _name(one.model, one.precision) for one in alive
    )
    served = f" (served: {_listed(names)})" if alive else ""
    lack = f"no worker serves {_name(model, job.precision)}{served}"
    if model not in (one.model for one in alive) and any(_last_word(one.model) == _last_word(model) for one in alive):
        return f"{lack}; names must match exactly, so submit it again under a served one"
    flag = "" if job.precision == "exact" else f" --precision {job.precision}"
    return f"{lack}; start one with: ovbatch worker --model {model}{flag}"


def _last_word(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2].casefold()


def _serves(registration: Registration, job: Job) -> bool:
    return (registration.model, registration.precision) == (job.model, job.precision)


def _name(model: str, precision: str) -> str:
    return model if precision == "exact" else f"{model} at {precision}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(set(names)))
