"""What `ovbatch` and its Python client need beyond the Batch API, to work through a server as they do without."""

from dataclasses import replace

from fastapi import APIRouter

from ovbatch_api.bodies import JsonBody, described_by
from ovbatch_api.catalogue import Served
from ovbatch_api.services import Server, Services
from ovbatch_api.vetting import vetted
from ovbatch_core.errors import UsageError
from ovbatch_core.jobs import Job
from ovbatch_core.rows import values
from ovbatch_core.rows.generation import check_defaults
from ovbatch_core.rows.openai_batch import Batch
from ovbatch_core.store.jobs import NewJob
from ovbatch_core.transfer import Order, Receipt

router = APIRouter(tags=["client"])


@router.post("/v1/jobs", openapi_extra=described_by(Order))
def submit_job(body: JsonBody, server: Server) -> Receipt:
    """Make a job of an upload, as `ovbatch submit` does: the answer waits for intake, and a refusal leaves no job."""
    order, catalogue, warnings = values.validated(Order, body), server.catalogue(), list[str]()
    new = _checked(order.job)
    model = catalogue.find(new.model, new.precision).model if new.model else None
    records = server.uploads.records(server.uploads.get(order.input_file_id), order.reading, warnings.append)
    records = vetted(records, catalogue, new.model, new.precision)
    job = server.jobs.submit(replace(new, model=model), records, strict=order.strict, warn=warnings.append)
    return Receipt(batch=server.jobs.status(job.id), warnings=warnings)


@router.get("/v1/jobs")
def resumable_jobs(resume_key: str, server: Server) -> list[Batch]:
    """The jobs of one `ovbatch run` whose results it has not delivered, and whose model is still the same."""
    jobs = server.backend.jobs.resumable(resume_key) if resume_key.isprintable() else []
    return server.jobs.describe([job for job in jobs if _can_go_on(server, job)])


@router.post("/v1/jobs/{job_id}/delivered", status_code=204)
def mark_delivered(job_id: str, server: Server) -> None:
    """From now on the same `ovbatch run` makes a new job."""
    server.backend.jobs.mark_delivered(server.backend.jobs.get(job_id).id)


def _checked(new: NewJob) -> NewJob:
    check_defaults(new.options.defaults)
    if not -1000 <= new.priority <= 1000:
        raise values.invalid("priority", new.priority, "from -1000 to 1000")
    if "\0" in f"{new.input_name}{new.resume_key}":
        raise UsageError("the input's name and the resume key cannot hold a NUL")
    return new


def _can_go_on(server: Services, job: Job) -> bool:
    fingerprints = server.catalogue().fingerprints(Served(job.model or "", job.precision))
    return job.fingerprint is None or not fingerprints or job.fingerprint in fingerprints
