"""Why a job that is in progress makes none."""

from collections.abc import Iterable, Sequence

from ovbatch_core.jobs import Job, Status
from ovbatch_core.store.workers import Service, Sighting


def waiting_reason(job: Job, sightings: Sequence[Sighting]) -> str | None:
    """None while some worker is able to run the job."""
    if job.status is not Status.IN_PROGRESS:
        return None
    open_to_job = [seen for seen in sightings if seen.service.job_id in (None, job.id)]
    alive = [seen.service for seen in open_to_job if seen.is_alive and seen.service.fingerprint]
    serving = [service for service in alive if _serves(service, job)]
    matching = [service for service in serving if job.fingerprint in (None, service.fingerprint)]
    if any(service.problem is None for service in matching):
        return None
    if serving and not matching:
        theirs = _listed((service.fingerprint or "")[:12] for service in serving)
        return (
            f"the job began on the model with fingerprint {(job.fingerprint or '')[:12]} and the workers have "
            f"{theirs}; start a worker on the earlier files, or submit the job again"
        )
    for seen in open_to_job:
        if _serves(seen.service, job) and seen.service.problem:
            return f"the worker {seen.service.id} cannot run {job.model}: {seen.service.problem}"
    served = f" (served: {_listed(_name(s.model, s.precision) for s in alive)})" if alive else ""
    flag = "" if job.precision == "exact" else f" --precision {job.precision}"
    return (
        f"no worker serves {_name(job.model or '', job.precision)}{served}; "
        f"start one with: ovbatch worker --model {job.model}{flag}"
    )


def _serves(service: Service, job: Job) -> bool:
    return (service.model, service.precision) == (job.model, job.precision)


def _name(model: str, precision: str) -> str:
    return model if precision == "exact" else f"{model} at {precision}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(set(names)))
