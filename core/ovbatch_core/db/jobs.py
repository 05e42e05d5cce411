"""The life of a job: created, published, cancelled, retried, failed, deleted."""

import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import sqlalchemy as sa
from pydantic import TypeAdapter

from ovbatch_core.db.connection import Database
from ovbatch_core.db.tables import batch_requests, files, jobs, shards
from ovbatch_core.domain.jobs import Job, JobCounts, NewJob, Shape, Status
from ovbatch_core.errors import OvbatchError, UsageError, no_such_job

# Built once: every status poll runs it, and building it costs more than running it.
_ONE_JOB = sa.select(jobs).where(jobs.c.id == sa.bindparam("id"))


@dataclass(frozen=True)
class Contents:
    """What intake found in a job's input."""

    model: str
    shape: Shape
    kinds: tuple[str, ...]
    total: int
    windows: int
    tally: JobCounts  # of the rows that intake refused


@dataclass(frozen=True)
class NewShard:
    window: int
    row_group: int
    size: int


@dataclass(frozen=True)
class LostShard:
    id: int
    rows: Sequence[int]  # those that no newer shard has


@dataclass(frozen=True)
class Loss:
    """A job's recorded shards, parted by whether their result files can still be read."""

    lost: Sequence[LostShard]
    sound: set[int]
    sound_tally: JobCounts


class Jobs:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._now = database.now
        self._lease_seconds = lease_seconds

    def get(self, job_id: str) -> Job:
        with self._database.reading() as connection:
            row = connection.execute(_ONE_JOB, {"id": job_id}).first() if job_id.isprintable() else None
        if row is None:
            raise no_such_job(job_id)
        return as_job(row)

    def newest(self, limit: int | None = None, *, after: str | None = None) -> list[Job]:
        """`after` is the last job of the page before."""
        if after is None:
            return self._select(sa.true(), limit)
        last = self.get(after)
        tied = (jobs.c.created_at == last.created_at) & (jobs.c.id > last.id)
        return self._select((jobs.c.created_at < last.created_at) | tied, limit)

    def count_by_status(self) -> Counter[str]:
        query = sa.select(jobs.c.status, sa.func.count()).group_by(jobs.c.status)
        with self._database.reading() as connection:
            return Counter(dict(connection.execute(query).all()))

    def resumable(self, key: str) -> list[Job]:
        """The jobs of one command that still run, or whose results it has not handed over yet. Newest first."""
        statuses = (Status.IN_PROGRESS.value, Status.COMPLETED.value)
        return self._select((jobs.c.resume_key == key) & jobs.c.status.in_(statuses))

    def mark_delivered(self, job_id: str) -> None:
        """From now on the same command makes a new job."""
        with self._database.writing() as connection:
            connection.execute(jobs.update().where(jobs.c.id == job_id).values(resume_key=None))

    def ended_before(self, seconds_ago: float) -> list[Job]:
        return self._select(jobs.c.ended_at < self._now - seconds_ago)

    def create(self, new: NewJob) -> Job:
        with self._database.writing() as connection:
            return insert_job(connection, new, self._now, intake_seconds=self._lease_seconds)

    def renew_intake(self, job_id: str) -> None:
        renewal = jobs.update().values(intake_expires_at=self._now + self._lease_seconds)
        with self._database.writing() as connection:
            connection.execute(renewal.where(jobs.c.id == job_id, jobs.c.status == Status.VALIDATING.value))

    def fail_abandoned_intakes(self) -> None:
        """Ends the jobs whose submitter died. They never had a shard, so nothing of them has run."""
        abandoned = (jobs.c.status == Status.VALIDATING.value, jobs.c.intake_expires_at < self._now)
        has_upload = jobs.c.id.in_(
            sa.select(batch_requests.c.job_id)
        )  # its input is stored, and a server reads it again
        error = "the submitter stopped before the input was read; submit it again"
        with self._database.writing() as connection:
            connection.execute(jobs.update().where(*abandoned, ~has_upload).values(self._failure(error)))

    def publish(self, job_id: str, contents: Contents, new_shards: Sequence[NewShard]) -> Job:
        with self._database.writing() as connection:
            job = lock_job(connection, job_id)
            if job.status is not Status.VALIDATING:
                raise OvbatchError(f"{job_id} is {job.status.value}, and its input was not read to the end")
            if new_shards:
                waiting = shards.insert().values(job_id=job_id, state="waiting")
                connection.execute(waiting, [asdict(shard) for shard in new_shards])
            values = {**vars(contents), "tally": stored(contents.tally), "published_at": self._now}
            job = update_job(connection, job_id, status=Status.IN_PROGRESS.value, **values)
            return settle(connection, job, self._now)

    def cancel(self, job_id: str) -> Job:
        """The job is `cancelling` until each worker has recorded the rows that it had finished."""
        with self._database.writing() as connection:
            job = lock_job(connection, job_id)
            if job.status is Status.VALIDATING:
                times = {"cancelling_at": self._now, "ended_at": self._now}
                return update_job(connection, job_id, status=Status.CANCELLED.value, **times)
            if job.status is Status.IN_PROGRESS:
                job = update_job(connection, job_id, status=Status.CANCELLING.value, cancelling_at=self._now)
            return settle(connection, job, self._now)

    def fail(self, job_id: str, error: str) -> None:
        """Ends a job that cannot go on. Its finished rows are kept."""
        running = jobs.update().where(jobs.c.id == job_id, jobs.c.status == Status.IN_PROGRESS.value)
        self._database.change(running.values(self._failure(error)))

    def retry(self, job_id: str, overrides: Mapping[str, Any] | None = None, loss: Loss | None = None) -> Job:
        """Runs an ended job's unfinished rows, and again those that failed in a worker or were lost."""
        with self._database.writing() as connection:
            job = lock_job(connection, job_id)
            if not job.status.is_final:
                raise UsageError(f"{job_id} is still {job.status.value}; wait for it or cancel it first")
            if job.published_at is None:
                raise UsageError(f"the input of {job_id} was never read to the end; submit it again")
            reopened = _reopen_lost(connection, job_id, loss) if loss else Counter[str]()
            reopened += _reopen_failures(connection, job_id)
            # Only failed rows are ever superseded, so every success in a sound file still counts.
            tally = replace(loss.sound_tally if loss else job.tally, failures=job.tally.failures - reopened)
            options = job.options.model_copy(update={"overrides": {**job.options.overrides, **(overrides or {})}})
            connection.execute(files.delete().where(files.c.job_id == job_id))
            connection.execute(batch_requests.update().where(batch_requests.c.job_id == job_id).values(expires_at=None))
            job = update_job(
                connection,
                job_id,
                status=Status.IN_PROGRESS.value,
                tally=stored(tally),
                options=options.model_dump(mode="json"),
                crash_streak=0,
                # With other options it is no longer the job that its command would make.
                **({"resume_key": None} if overrides else {}),
                **dict.fromkeys(("error", "cancelling_at", "ended_at")),
            )
            return settle(connection, job, self._now)

    def delete(self, job_id: str) -> None:
        with self._database.writing() as connection:
            lock_job(connection, job_id)
            connection.execute(jobs.delete().where(jobs.c.id == job_id))

    def _failure(self, error: str) -> dict[str, Any]:
        return {"status": Status.FAILED.value, "error": error, "ended_at": self._now}

    def _select(self, condition: sa.ColumnElement[bool], limit: int | None = None) -> list[Job]:
        query = sa.select(jobs).where(condition).order_by(jobs.c.created_at.desc(), jobs.c.id).limit(limit)
        with self._database.reading() as connection:
            return [as_job(row) for row in connection.execute(query)]


def insert_job(connection: sa.Connection, new: NewJob, now: sa.ColumnElement[float], *, intake_seconds: float) -> Job:
    values = {
        **asdict(new),
        "id": f"batch_{uuid.uuid4().hex[:16]}",
        "status": Status.VALIDATING.value,
        "options": new.options.model_dump(mode="json"),
        "kinds": [],
        "tally": stored(JobCounts()),
        "created_at": now,
        "intake_expires_at": now + intake_seconds,
        **dict.fromkeys(("total", "windows", "crash_streak", "last_claimed_at"), 0),
    }
    return as_job(connection.execute(jobs.insert().values(values).returning(jobs)).one())


def _reopen_failures(connection: sa.Connection, job_id: str) -> Counter[str]:
    """Makes new shards of the failed rows, and returns how many there were of each error code."""
    with_failures = (shards.c.job_id == job_id, shards.c.failures.is_not(None))
    codes: Counter[str] = Counter()
    for shard in connection.execute(sa.select(shards).where(*with_failures)).all():
        codes.update(shard.failures.values())
        _reopen(connection, shard, [int(row) for row in shard.failures])
    connection.execute(shards.update().where(*with_failures).values(failures=None))
    return codes


def _reopen_lost(connection: sa.Connection, job_id: str, loss: Loss) -> Counter[str]:
    """Replaces the lost shards by new ones, and returns how many of their rows had failed with each error code."""
    recorded = connection.scalars(sa.select(shards.c.id).where(shards.c.job_id == job_id, shards.c.state == "done"))
    if set(recorded) != loss.sound | {lost.id for lost in loss.lost}:
        raise OvbatchError(f"the results of {job_id} changed while they were checked; try again")
    codes: Counter[str] = Counter()
    for lost in loss.lost:
        shard = connection.execute(shards.delete().where(shards.c.id == lost.id).returning(shards)).one()
        codes.update((shard.failures or {}).values())
        if lost.rows:
            _reopen(connection, shard, lost.rows)
    return codes


def _reopen(connection: sa.Connection, shard: sa.Row[Any], rows: Sequence[int]) -> None:
    place = {"job_id": shard.job_id, "window": shard.window, "row_group": shard.row_group}
    connection.execute(shards.insert().values(**place, rows=rows, size=len(rows), state="waiting"))


_JOB = TypeAdapter(Job)
_COUNTS = TypeAdapter(JobCounts)


def as_job(row: sa.Row[Any]) -> Job:
    return _JOB.validate_python(row._asdict())


def stored(tally: JobCounts) -> Any:
    return _COUNTS.dump_python(tally, mode="json")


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
