"""Who serves which model, and how much work waits for each."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, fields

import sqlalchemy as sa

from ovbatch_core.db.connection import Repository
from ovbatch_core.db.tables import jobs, shards, workers
from ovbatch_core.domain.jobs import Job, Status
from ovbatch_core.domain.workers import Backlog, Registration, WorkerStatus

# A worker that died stays listed for this long, so that its last problem can still be read.
_REMEMBERED_SECONDS = 3600
_MIN_SHARE_ROWS = 16  # fewer rows make inefficient batches


class Workers(Repository):
    def register(self, worker_id: str, registrations: Sequence[Registration]) -> None:
        """Registers a worker, or records its heartbeat. With no registrations, it signs off."""
        with self._database.writing() as connection:
            connection.execute(workers.delete().where(workers.c.id == worker_id))
            for registration in registrations:
                connection.execute(workers.insert().values(**asdict(registration), heartbeat_at=self._now))

    def remove_dead(self) -> None:
        self._database.change(workers.delete().where(workers.c.heartbeat_at < self._now - _REMEMBERED_SECONDS))

    def statuses(self) -> list[WorkerStatus]:
        silence = (self._now - workers.c.heartbeat_at).label("silence")
        is_alive = (workers.c.heartbeat_at > self._alive_since).label("is_alive")
        query = sa.select(workers, silence, is_alive).order_by(*workers.primary_key)
        held = sa.select(shards.c.owner, shards.c.job_id, shards.c.size)
        shard_counts, rows = Counter[str](), defaultdict[str, Counter[str]](Counter)
        with self._database.reading() as connection:
            registered = connection.execute(query).all()
            for owner, job_id, size in connection.execute(held.where(shards.c.owner.in_(sa.select(workers.c.id)))):
                shard_counts[owner] += 1
                rows[owner][job_id] += size
        return [
            WorkerStatus(
                registration=Registration(**{key.name: getattr(worker, key.name) for key in fields(Registration)}),
                silent_seconds=worker.silence,
                is_alive=worker.is_alive,
                shards_held=shard_counts[worker.id],
                rows_held=dict(rows[worker.id]),
            )
            for worker in registered
        ]

    def fair_share(self, job: Job, held_rows: int) -> int:
        """How many of a claimed shard's rows to keep. Near a job's end it is fewer, so all workers finish together."""
        serving = (workers.c.model == job.model, workers.c.precision == job.precision, workers.c.problem.is_(None))
        able = (workers.c.fingerprint == job.fingerprint, sa.func.coalesce(workers.c.job_id, job.id) == job.id)
        alive = workers.c.heartbeat_at > self._alive_since
        with self._database.reading() as connection:
            count = connection.scalar(sa.select(sa.func.count()).where(*serving, *able, alive)) or 0
            if count < 2:
                return held_rows
            waiting = sa.select(shards.c.size).where(shards.c.job_id == job.id, shards.c.state == "waiting")
            rows_left = held_rows + sum(connection.scalars(waiting.limit(2 * count)))
        return max(rows_left // (2 * count), _MIN_SHARE_ROWS)

    def backlogs(self) -> list[Backlog]:
        """The work that nobody holds, for each model and precision."""
        query = (
            sa.select(jobs.c.model, jobs.c.precision, sa.func.count(), sa.func.sum(shards.c.size))
            .join(shards)
            .where(jobs.c.status == Status.IN_PROGRESS.value, shards.c.state == "waiting")
            .group_by(jobs.c.model, jobs.c.precision)
        )
        return [Backlog(*row) for row in self._database.rows(query)]
