"""One job's database row: reading it, locking it, and ending the job when its shards allow."""

from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from ovbatch_core.errors import no_such_job
from ovbatch_core.jobs import Job, Status, Tally
from ovbatch_core.store.tables import jobs, shards

_JOB = TypeAdapter(Job)
_TALLY = TypeAdapter(Tally)


def as_job(row: sa.Row[Any]) -> Job:
    return _JOB.validate_python(row._asdict())


def stored(tally: Tally) -> Any:
    return _TALLY.dump_python(tally, mode="json")


def lock_job(connection: sa.Connection, job_id: str) -> Job:
    """Whoever changes a job or the state of its shards takes this lock first, so that they cannot deadlock."""
    locking = sa.select(jobs).where(jobs.c.id == job_id).with_for_update()
    row = connection.execute(locking).first() if job_id.isprintable() else None  # Postgres refuses a NUL
    if row is None:
        raise no_such_job(job_id)
    return as_job(row)


def update_job(connection: sa.Connection, job_id: str, **values: Any) -> Job:
    return as_job(connection.execute(jobs.update().where(jobs.c.id == job_id).values(values).returning(jobs)).one())


def settle(connection: sa.Connection, job: Job, now: sa.ColumnElement[float]) -> Job:
    """Ends a locked job that has nothing left to wait for."""
    if job.status not in (Status.IN_PROGRESS, Status.CANCELLING):
        return job
    if job.tally.finished == job.total:
        return update_job(connection, job.id, status=Status.COMPLETED.value, ended_at=now)
    leased = sa.exists().where(shards.c.job_id == job.id, shards.c.state == "leased")
    if job.status is Status.CANCELLING and not connection.scalar(sa.select(leased)):
        return update_job(connection, job.id, status=Status.CANCELLED.value, ended_at=now)
    return job
