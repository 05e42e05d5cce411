"""How fast the work goes, read from the times at which shards were recorded."""

import sqlalchemy as sa

from ovbatch_core.jobs import Job, Status
from ovbatch_core.store.database import Database
from ovbatch_core.store.tables import shards

# Enough to even out shards of different cost, and few enough that a worker that joins shows soon.
_RECENT_COMMITS = 32


class Pace:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._now = database.now

    def seconds_left(self, job: Job) -> float | None:
        """At the speed of the job's latest commits. None before the first."""
        if job.status is not Status.IN_PROGRESS or job.started_at is None or not job.tally.finished:
            return None
        query = (
            sa.select(shards.c.committed_at, shards.c.size, self._now - shards.c.committed_at)
            .where(shards.c.job_id == job.id, shards.c.committed_at.is_not(None))
            .order_by(shards.c.committed_at.desc())
            .limit(_RECENT_COMMITS + 1)
        )
        with self._database.reading() as connection:
            commits = connection.execute(query).all()
        rows = sum(commit.size for commit in commits[:_RECENT_COMMITS])
        if not rows:
            return None
        start = commits[-1].committed_at if len(commits) > _RECENT_COMMITS else job.started_at
        latest, _, since_latest = commits[0]
        left = (job.total - job.tally.finished) * (latest - start) / rows
        # The estimate counts down between commits, but a late commit must not let it reach zero.
        return round(float(max(left - since_latest, left / 2)), 1)

    def rows_per_second(self, seconds: float, periods: int) -> list[float]:
        """Of all jobs together, in each of the periods that make up the last `seconds`. Oldest first."""
        length = seconds / periods
        with self._database.reading() as connection:
            start = connection.execute(sa.select(self._now)).scalar_one() - seconds
            elapsed = (shards.c.committed_at - start) / length
            # A cast cuts on SQLite, which may lack floor(), and rounds on Postgres.
            period = sa.cast(elapsed if self._database.is_sqlite else sa.func.floor(elapsed), sa.Integer).label(
                "period"
            )
            query = sa.select(period, sa.func.sum(shards.c.size)).where(shards.c.committed_at >= start)
            rows = dict(connection.execute(query.group_by("period")).all())
        return [rows.get(index, 0) / length for index in range(periods)]
