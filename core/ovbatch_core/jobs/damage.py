"""Which of a job's recorded result files are lost, and what the job's counts are without them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ovbatch_core.backend import Backend
from ovbatch_core.db.jobs import Loss, LostShard
from ovbatch_core.db.shards import Shard
from ovbatch_core.domain.jobs import Job, JobCounts
from ovbatch_core.domain.requests import Request
from ovbatch_core.domain.results import Result
from ovbatch_core.errors import DamagedError, RowError
from ovbatch_core.jobs.counts import row_counts
from ovbatch_core.protocol import shapes
from ovbatch_core.storage.job_files import ARITHMETIC, WIDTHS, JobFiles


class Inspection:
    """Checks each input window and result file of a job. It raises for a damaged input, which cannot be recomputed."""

    def __init__(self, backend: Backend, job: Job) -> None:
        self._job = job
        self._files = JobFiles(backend.storage, job.id)
        self._intact: list[Shard] = []
        self._lost: list[LostShard] = []
        self._causes: list[str] = []
        self.provenance = defaultdict[str, set[str | None]](set)  # what the intact files say, None where one does not
        for window in range(job.windows):
            self._check(self._files.row_groups(window), backend.shards.of_window(job.id, window))

    def require_intact(self) -> None:
        if self._causes:
            first, *others = self._causes
            more = f", and {len(others):,} more of the job's result files cannot be read" if others else ""
            rows = sum(len(lost.rows) for lost in self._lost)
            remedy = f"`ovbatch retry {self._job.id}` computes the {rows:,} lost row{'s' * (rows != 1)} again"
            raise DamagedError(f"{first}{more}; {remedy}")

    def loss(self) -> Loss | None:
        if not self._lost:
            return None
        return Loss(self._lost, {shard.id for shard in self._intact}, sum(self._intact_counts(), JobCounts()))

    def _check(self, row_groups: Sequence[Sequence[int]], shards: Sequence[Shard]) -> None:
        """A row belongs to the newest shard that has it: an older one handed it back, or failed on it."""
        taken: set[int] = set()
        for shard in reversed(shards):
            given = set(row_groups[shard.row_group] if shard.rows is None else shard.rows)
            own = given - taken
            taken |= given
            if shard.result_name is None:
                continue
            try:
                stated = self._files.check_results(shard.result_name, count=shard.size, at_least=own, at_most=given)
            except DamagedError as error:
                self._causes.append(str(error))
                self._lost.append(LostShard(shard.id, sorted(own)))
            else:
                self._intact.append(shard)
                for name in (ARITHMETIC, WIDTHS):
                    self.provenance[name].add(stated.get(name))

    def _intact_counts(self) -> Iterator[JobCounts]:
        for shard in self._intact:
            assert shard.result_name is not None
            yield self._files.read_counts(shard.result_name) or self._recount(shard, shard.result_name)

    def _recount(self, shard: Shard, name: str) -> JobCounts:
        """For a file of format 1, which lacks its counts. What was computed for it can only be estimated."""
        job, rows = self._job, self._files.read_row_group(shard.window, shard.row_group)
        requests: dict[int, Request] = {}
        for row in rows:
            with suppress(RowError):  # a retry's options may no longer suit it
                requests[row.number] = shapes.parse_request(job.shape, row.fields, job.options)

        def identity(result: Result) -> bytes | int:
            return (requests[result.row].cache_key() if result.row in requests else None) or result.row

        results = [result for result in self._files.read_results(name)[0] if not result.error_code]
        fields = {row.number: row.fields for row in rows}
        counts = sum((row_counts(job, fields[result.row], result) for result in results), JobCounts())
        fresh = [identity(result) for result in results if not result.reused]
        share = _tokens(counts) / max(_tokens(job.counts), 1)
        computed = round(share * job.counts.computed_tokens)
        return replace(
            counts,
            repeated=len(fresh) - len(set(fresh)),
            computed_tokens=computed,
            estimated_tokens=computed,
            shared_tokens=round(share * job.counts.shared_tokens),
        )


def _tokens(counts: JobCounts) -> int:
    return counts.prompt_tokens + counts.completion_tokens
