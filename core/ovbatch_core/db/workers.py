"""Who serves which model, and how much work waits for each."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict

import sqlalchemy as sa

from ovbatch_core.db.connection import Database
from ovbatch_core.db.tables import jobs, shards, workers
from ovbatch_core.domain.jobs import Job, Status
from ovbatch_core.domain.workers import Backlog, Registration, WorkerStatus

# A worker that died stays listed for this long, so that its last problem can still be read.
_REMEMBERED_SECONDS = 3600
_LEAST_SHARE_ROWS = 16  # fewer batch badly


class Workers:
    def __init__(self, database: Database, lease_seconds: float) -> None:
        self._database = database
        self._now = database.now
        self._lease_seconds = lease_seconds

    def announce(self, worker_id: str, registrations: Sequence[Registration]) -> None:
        """Registers a worker, or records its heartbeat. With no registrations, it signs off."""
        with self._database.writing() as connection:
            connection.execute(workers.delete().where(workers.c.id == worker_id))
            for registration in registrations:
                connection.execute(workers.insert().values(**asdict(registration), heartbeat_at=self._now))

    def forget_the_dead(self) -> None:
        with self._database.writing() as connection:
            connection.execute(workers.delete().where(workers.c.heartbeat_at < self._now - _REMEMBERED_SECONDS))

    def statuses(self) -> list[WorkerStatus]:
        described = [column for column in workers.c if column.name != "heartbeat_at"]
        query = sa.select(self._now - workers.c.heartbeat_at, *described).order_by(*described[:3])
        held = sa.select(shards.c.owner, shards.c.job_id, shards.c.size).where(
            shards.c.owner.in_(sa.select(workers.c.id))
        )
        shard_counts, rows = Counter[str](), defaultdict[str, Counter[str]](Counter)
        with self._database.reading() as connection:
            heard = connection.execute(query).all()
            for owner, job_id, size in connection.execute(held):
                shard_counts[owner] += 1
                rows[owner][job_id] += size
        statuses = []
        for silence, *values in heard:
            registration = Registration(**{column.name: value for column, value in zip(described, values, strict=True)})
            statuses.append(
                WorkerStatus(
                    registration=registration,
                    silent_seconds=silence,
                    is_alive=silence < self._lease_seconds,
                    shards_held=shard_counts[registration.id],
                    rows_held=dict(rows[registration.id]),
                )
            )
        return statuses

    def fair_share(self, job: Job, held_rows: int) -> int:
        """How many of a claimed shard's rows to keep. Near a job's end it is fewer, so all workers finish together."""
        serving = (workers.c.model == job.model, workers.c.precision == job.precision, workers.c.problem.is_(None))
        able = (workers.c.fingerprint == job.fingerprint, sa.func.coalesce(workers.c.job_id, job.id) == job.id)
        alive = workers.c.heartbeat_at > self._now - self._lease_seconds
        with self._database.reading() as connection:
            count = connection.scalar(sa.select(sa.func.count()).where(*serving, *able, alive)) or 0
            if count < 2:
                return held_rows
            waiting = sa.select(shards.c.size).where(shards.c.job_id == job.id, shards.c.state == "waiting")
            rows_left = held_rows + sum(connection.scalars(waiting.limit(2 * count)))
        return max(rows_left // (2 * count), _LEAST_SHARE_ROWS)

    def backlogs(self) -> list[Backlog]:
        """The work that nobody holds, for each model and precision."""
        query = (
            sa.select(jobs.c.model, jobs.c.precision, sa.func.count(), sa.func.sum(shards.c.size))
            .join(shards)
            .where(jobs.c.status == Status.IN_PROGRESS.value, shards.c.state == "waiting")
            .group_by(jobs.c.model, jobs.c.precision)
        )
        with self._database.reading() as connection:
            return [Backlog(*row) for row in connection.execute(query)]
