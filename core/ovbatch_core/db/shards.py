"""The life of a shard: claimed under a lease, then recorded, handed back, or split after a crash."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import sqlalchemy as sa

from ovbatch_core.db.connection import Repository
from ovbatch_core.db.jobs import as_job, counts_json, end_if_done, failure, lock_job, update_job
from ovbatch_core.db.tables import jobs, shards
from ovbatch_core.domain.jobs import Job, JobCounts, Lease, ModelVersion, Status
from ovbatch_core.errors import ErrorCode, NotFoundError

log = logging.getLogger(__name__)

# When this many consecutive rows each kill the engine, the engine is at fault and the job fails.
MAX_CRASH_STREAK = 5

_WAITING = {"state": "waiting", "owner": None, "lease_expires_at": None}


@dataclass(frozen=True, kw_only=True)
class Commit:
    """A worker's results for a shard, and the rows that it hands back."""

    result_name: str
    counts: JobCounts
    failures: Mapping[int, str]  # error codes by row
    unfinished: Sequence[int] = ()


@dataclass(frozen=True)
class Shard:
    id: int
    window: int
    row_group: int
    rows: Sequence[int] | None  # None for the whole row group
    size: int  # once it is recorded, the rows in its file
    result_name: str | None


class Shards(Repository):
    def claim(
        self,
        owner: str,
        versions: Sequence[ModelVersion],
        *,
        job_id: str | None = None,
        skip_jobs: Collection[str] = (),
    ) -> Lease | None:
        """A shard of the job with the highest priority; among equals, of the one that has waited longest."""
        servable = (
            (jobs.c.model == version.model)
            & (jobs.c.precision == version.precision)
            & (sa.func.coalesce(jobs.c.fingerprint, version.fingerprint) == version.fingerprint)
            for version in versions
        )
        next_job = (
            sa.select(jobs)
            .where(jobs.c.status == Status.IN_PROGRESS.value, sa.or_(*servable))
            .where(sa.exists().where(shards.c.job_id == jobs.c.id, shards.c.state == "waiting"))
            .where(jobs.c.id == job_id if job_id else sa.true())
            .where(jobs.c.id.not_in(list(skip_jobs)) if skip_jobs else sa.true())
            .order_by(jobs.c.priority.desc(), jobs.c.last_claimed_at, jobs.c.created_at)
            .limit(1)
            .with_for_update(of=jobs)
        )
        while True:
            with self._database.writing() as connection:
                row = connection.execute(next_job).first()
                if row is None:
                    return None
                version = next(one for one in versions if (one.model, one.precision) == (row.model, row.precision))
                # No lease means that others took the job's last shards while we waited for its lock.
                if lease := self._lease(connection, as_job(row), owner, version):
                    return lease

    def held_by(self, owner: str) -> dict[tuple[int, int], Status]:
        """The status of the job behind each (shard, token) that the owner holds."""
        query = sa.select(shards.c.id, shards.c.token, jobs.c.status).join(jobs).where(shards.c.owner == owner)
        return {(shard, token): Status(status) for shard, token, status in self._database.rows(query)}

    def renew(self, owner: str) -> None:
        # A locked shard is being recorded or taken away at this moment, and needs no lease afterwards.
        held = sa.select(shards.c.id).where(shards.c.owner == owner).with_for_update(skip_locked=True)
        renewal = shards.update().where(shards.c.id.in_(held), shards.c.owner == owner)
        self._database.change(renewal.values(lease_expires_at=self._lease_end))

    def commit(self, lease: Lease, commit: Commit) -> bool:
        """Records a result file with its counts. Refused, with no change, once the lease has been lost."""
        done = {
            **_WAITING,
            "state": "done",
            "result_name": commit.result_name,
            "size": commit.counts.finished,
            "failures": {str(row): code for row, code in commit.failures.items()} or None,
            "committed_at": self._now,
        }
        with suppress(NotFoundError), self._database.writing() as connection:
            job = lock_job(connection, lease.job.id)
            if not connection.execute(shards.update().where(_held(lease.shard, lease.token)).values(done)).rowcount:
                return False
            _add_shard(connection, lease, commit.unfinished, suspect=lease.suspect)
            crashed = commit.counts.failures[ErrorCode.ENGINE_CRASHED.value]
            streak = 0 if commit.counts.succeeded else jobs.c.crash_streak + crashed
            job = update_job(connection, job.id, counts=counts_json(job.counts + commit.counts), crash_streak=streak)
            if not end_if_done(connection, job, self._now).status.is_final and crashed:
                self._fail_after_streak(connection, job)
            return True
        return False

    def release(self, shard: int, token: int) -> None:
        self._release(_held(shard, token))

    def release_all(self, owner: str) -> None:
        self._release(shards.c.owner == owner)

    def release_expired(self) -> None:
        for job_id in self._release(shards.c.lease_expires_at < self._now):
            log.warning("%s: a worker has fallen silent, and its shards are free for others", job_id)

    def release_after_crash(self, owner: str, *, had_other_work: bool = False) -> None:
        """Hands back what was in an engine that died. A single row that died alone has the crash counted."""
        held = self._database.rows(sa.select(shards.c.size, shards.c.suspect).where(shards.c.owner == owner))
        alone = [tuple(shard) for shard in held] == [(1, True)] and not had_other_work
        self._release(shards.c.owner == owner, suspect=True, crashes=shards.c.crashes + int(alone))

    def split(self, lease: Lease, kept: Sequence[int], rest: Sequence[int]) -> bool:
        """Narrows a held shard to the rows `kept`. The `rest` become a waiting shard, suspect if this one is."""
        narrowing = shards.update().where(_held(lease.shard, lease.token)).values(rows=list(kept), size=len(kept))
        with suppress(NotFoundError), self._database.writing() as connection:
            lock_job(connection, lease.job.id)
            if connection.execute(narrowing).rowcount:
                _add_shard(connection, lease, rest, suspect=lease.suspect)
                return True
        return False

    def result_names(self, job_id: str, window: int) -> list[str]:
        """A window's recorded files, oldest shard first: where a row is in several, the last one counts."""
        recorded = (shards.c.job_id == job_id, shards.c.state == "done", shards.c.window == window)
        return self._database.scalars(sa.select(shards.c.result_name).where(*recorded).order_by(shards.c.id))

    def result_names_by_window(self, job_id: str) -> dict[int, list[str]]:
        recorded = sa.select(shards.c.window, shards.c.result_name).where(
            shards.c.job_id == job_id, shards.c.state == "done"
        )
        names: dict[int, list[str]] = {}
        for window, name in self._database.rows(recorded.order_by(shards.c.id)):
            names.setdefault(window, []).append(name)
        return names

    def of_window(self, job_id: str, window: int) -> list[Shard]:
        """In every state, oldest first."""
        query = sa.select(*(shards.c[field.name] for field in fields(Shard))).order_by(shards.c.id)
        # With the states named, the index reaches the window without passing all of the job's shards.
        query = query.where(shards.c.job_id == job_id, shards.c.state.in_(("waiting", "leased", "done")))
        return [Shard(*row) for row in self._database.rows(query.where(shards.c.window == window))]

    def live_tokens(self, job_id: str) -> list[tuple[int, int]]:
        """Each (shard, token) whose file is recorded, or may still be."""
        query = sa.select(shards.c.id, shards.c.token).where(shards.c.job_id == job_id, shards.c.state != "waiting")
        return [(shard, token) for shard, token in self._database.rows(query)]

    def _lease(self, connection: sa.Connection, job: Job, owner: str, version: ModelVersion) -> Lease | None:
        # The smallest piece of a row group goes first, so that bisection reaches a row that kills the engine soon.
        first = (
            sa.select(shards.c.id)
            .where(shards.c.job_id == job.id, shards.c.state == "waiting")
            .order_by(shards.c.window, shards.c.row_group, shards.c.size, shards.c.id)
            .limit(1)
        )
        claiming = shards.update().where(shards.c.id == first.scalar_subquery(), shards.c.state == "waiting")
        values = {"state": "leased", "owner": owner, "token": shards.c.token + 1, "lease_expires_at": self._lease_end}
        shard = connection.execute(claiming.values(values).returning(shards)).first()
        if shard is None:
            return None
        if job.options.classifier != version.classifier:
            options = job.options.model_copy(update={"classifier": version.classifier})
            update_job(connection, job.id, options=options.model_dump(mode="json"))
        job = update_job(
            connection,
            job.id,
            fingerprint=version.fingerprint,
            embedding_width=version.embedding_width,
            started_at=sa.func.coalesce(jobs.c.started_at, self._now),
            last_claimed_at=self._now,
        )
        rows = None if shard.rows is None else tuple(shard.rows)
        return Lease(job, shard.id, shard.token, shard.window, shard.row_group, rows, shard.suspect, shard.crashes)

    def _release(self, condition: sa.ColumnElement[bool], **values: Any) -> Sequence[str]:
        """Returns the jobs that it touched."""
        job_ids = self._database.scalars(sa.select(shards.c.job_id).where(condition).distinct())
        release = shards.update().where(condition).values({**_WAITING, **values})
        for job_id in job_ids:
            with suppress(NotFoundError), self._database.writing() as connection:
                job = lock_job(connection, job_id)
                connection.execute(release.where(shards.c.job_id == job_id))
                end_if_done(connection, job, self._now)
        return job_ids

    def _fail_after_streak(self, connection: sa.Connection, job: Job) -> None:
        error = (
            f"the engine died on each of {MAX_CRASH_STREAK} rows in a row, so the rows are not the cause; "
            "see the worker's log, and then run: ovbatch retry " + job.id
        )
        at_limit = jobs.update().where(jobs.c.id == job.id, jobs.c.crash_streak >= MAX_CRASH_STREAK)
        connection.execute(at_limit.values(failure(error, self._now)))


def _held(shard: int, token: int) -> sa.ColumnElement[bool]:
    return (shards.c.id == shard) & (shards.c.token == token) & (shards.c.state == "leased")


def _add_shard(connection: sa.Connection, parent: Lease, rows: Sequence[int], *, suspect: bool) -> None:
    if rows:
        place = {"job_id": parent.job.id, "window": parent.window, "row_group": parent.row_group}
        values = {**place, "rows": list(rows), "size": len(rows), "state": "waiting", "suspect": suspect}
        connection.execute(shards.insert().values(values))
