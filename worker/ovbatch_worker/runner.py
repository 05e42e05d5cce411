"""The runner: it claims shards, keeps the engines fed, and commits results. It is the same under Celery."""

import logging
import os
import pkgutil
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ovbatch_core.backend import Backend
from ovbatch_core.errors import ErrorCode, ModelError, RowError, UnavailableError
from ovbatch_core.job_files import JobFiles
from ovbatch_core.jobs import Job, Lease, Status, Tally
from ovbatch_core.results import Result
from ovbatch_core.rows import Row, shapes
from ovbatch_core.store.shards import Commit
from ovbatch_worker.answers import tally_of
from ovbatch_worker.assignment import Assignment
from ovbatch_worker.engines.model_engines import ModelEngines
from ovbatch_worker.flights import Flight, Flights
from ovbatch_worker.plans import Planner
from ovbatch_worker.pulse import Phase, Pulse

log = logging.getLogger(__name__)

# Generation needs several shards to fill a batch. The bound limits what a crash costs, and what one worker hoards.
MAX_SHARDS_HELD = 8
MAX_CRASHES_ALONE = 2
_POLL_SECONDS = 0.5


@dataclass(eq=False)
class _Held:
    """A shard under lease, and what has come of its rows so far."""

    lease: Lease
    rows: list[Row]
    engines: ModelEngines
    flights: list[Flight] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    result_name: str | None = None  # once the file is written
    is_closed: bool = False  # no more results will come

    def land(self, result: Result, tally: Tally) -> None:
        self.results.append(result)
        self.tally += tally
        self.is_closed = len(self.results) == len(self.rows)


class Runner:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._pulse = Pulse(assignment.pulse_file)
        self._attach()
        self._backend: Backend | None = None
        self._flights = Flights(self._pulse)
        self._engines: dict[tuple[str, str], ModelEngines] = {}
        self._held: list[_Held] = []
        self._polled_at = self._found_nothing_at = 0.0

    @property
    def is_stopping(self) -> bool:
        return bool(self._pulse.shared.stop_wanted or self._pulse.shared.has_given_up)

    def work(self, seconds: float = float("inf")) -> bool:
        """Works until nothing is left or the time is up, and returns whether it still holds work."""
        deadline = time.monotonic() + seconds
        self._found_nothing_at = 0.0
        while not self.is_stopping and time.monotonic() < deadline:
            if not self._turn():
                break
        if self.is_stopping:
            self._hand_back()
        self._pulse.shared.phase = Phase.IDLE
        return bool(self._held)

    def _attach(self) -> None:
        """Waits until the supervisor has dealt with what an earlier runner held."""
        while self._pulse.shared.pid not in (0, os.getpid()):
            time.sleep(0.05)
        self._pulse.shared.pid = os.getpid()

    @property
    def _store(self) -> Backend:
        self._backend = self._backend or Backend(self._assignment.settings)
        return self._backend

    def _turn(self) -> bool:
        self._pulse.shared.phase = Phase.KEEPING_BOOKS
        try:
            self._check_leases()
            self._commit_closed()
            self._claim_enough()
        except UnavailableError as error:
            # Nothing is lost: the rows in flight go on, and finished ones stay in memory until they are recorded.
            if str(error) != self._pulse.problem:
                log.warning("%s; trying again", error)
            self._pulse.problem = str(error)
            if not self._flights.is_busy:
                time.sleep(_POLL_SECONDS)
                return True
        except ModelError as error:
            self._pulse.problem = str(error)
            self._pulse.shared.has_given_up = True
            return False
        else:
            self._pulse.problem = None
            self._pulse.beat()
        with self._pulse.during(Phase.COMPUTING):
            self._flights.step()
        self._show_progress()
        return bool(self._held)

    def _check_leases(self) -> None:
        """Finds the shards that were taken away or deleted, and the jobs that were cancelled."""
        if time.monotonic() - self._polled_at < _POLL_SECONDS:
            return
        statuses = self._store.shards.held_by(self._assignment.worker_id)
        self._polled_at = time.monotonic()
        for held in list(self._held):
            status = statuses.pop((held.lease.shard, held.lease.token), None)
            if status is not Status.IN_PROGRESS:
                self._close(held)
            if status is None:
                self._held.remove(held)
        # These are leases whose claim was cut short by an outage. The supervisor would renew them for ever.
        for shard, token in statuses:
            self._store.shards.release(shard, token)

    def _claim_enough(self) -> None:
        """Claims before the engines drain, so that the device does not idle at a shard's end."""
        while self._flights.is_hungry and len(self._held) < MAX_SHARDS_HELD and not self.is_stopping:
            is_too_soon = self._held and time.monotonic() - self._found_nothing_at < _POLL_SECONDS
            if is_too_soon or any(held.lease.suspect for held in self._held):
                return
            offers = [model.offer for model in self._assignment.models]
            lease = self._store.shards.claim(self._assignment.worker_id, offers, job_id=self._assignment.job_id)
            if lease and lease.suspect and self._held:
                # It must run alone, or its crash would take others with it. It is still first when they are done.
                self._store.shards.release(lease.shard, lease.token)
                lease = None
            if lease is None:
                self._found_nothing_at = time.monotonic()
                return
            self._start(lease)

    def _start(self, lease: Lease) -> None:
        rows = JobFiles(self._store.storage, lease.job.id).read_shard(lease)
        if lease.suspect and len(rows) > 1:
            numbers, half = [row.number for row in rows], len(rows) // 2
            if not self._store.shards.split(lease, numbers[:half], numbers[half:]):
                return
            rows, lease = rows[:half], replace(lease, rows=tuple(numbers[:half]))
        held = _Held(lease, rows, self._engines_for(lease.job))
        self._held.append(held)
        planner = Planner(held.engines.model, held.engines.tokenizer, lease.job.options)
        with self._pulse.during(Phase.COMPUTING):
            for row in rows:
                self._launch(held, planner, row)
                self._pulse.beat()

    def _launch(self, held: _Held, planner: Planner, row: Row) -> None:
        job = held.lease.job
        try:
            if held.lease.crashes >= MAX_CRASHES_ALONE:
                raise RowError(ErrorCode.ENGINE_CRASHED, "the engine crashed or hung on this row, twice and alone")
            request = shapes.parse_request(job.shape, row.fields, job.options.defaults)
            plan = planner.plan(request, f"{job.id}/{row.number}")
        except RowError as error:
            result = Result.failure(row.number, row.line, error)
            held.land(result, tally_of(result, ()))
        else:
            held.flights.append(Flight(row.number, row.line, plan, held.engines, held.land))
            self._flights.launch(held.flights[-1])

    def _engines_for(self, job: Job) -> ModelEngines:
        served = next(m for m in self._assignment.models if (m.name, m.offer.precision) == (job.model, job.precision))
        key = (served.name, job.precision)
        if key not in self._engines:
            with self._pulse.during(Phase.LOADING):
                load = pkgutil.resolve_name(self._assignment.engines)
                self._engines[key] = load(served.prepared, self._assignment.device)
        return self._engines[key]

    def _close(self, held: _Held) -> None:
        for flight in held.flights:
            self._flights.cancel(flight)
        held.is_closed = True

    def _commit_closed(self) -> None:
        for held in [held for held in self._held if held.is_closed]:
            if held.results:
                self._commit(held)
            else:
                self._store.shards.release(held.lease.shard, held.lease.token)
            self._held.remove(held)
            self._show_progress()

    def _commit(self, held: _Held) -> None:
        lease, engines = held.lease, held.engines
        # Written once only: if the commit below went through unacknowledged, readers already have this file.
        if held.result_name is None:
            provenance = {
                "ovbatch.fingerprint": engines.model.fingerprint,
                "ovbatch.precision": engines.model.precision,
                "ovbatch.arithmetic": engines.device.arithmetic(engines.model.precision),
            }
            held.result_name = JobFiles(self._store.storage, lease.job.id).write_results(
                lease, held.results, provenance
            )
        finished = {result.row for result in held.results}
        commit = Commit(
            result_name=held.result_name,
            tally=held.tally,
            failures={result.row: result.error_code for result in held.results if result.error_code},
            unfinished=[row.number for row in held.rows if row.number not in finished],
        )
        if self._store.shards.commit(lease, commit):
            self._pulse.shared.commits += 1
        else:
            log.warning(
                "shard %d of %s is not this worker's any more; its results are dropped",
                lease.shard,
                lease.job.id,
            )

    def _hand_back(self) -> None:
        """Records the rows that are finished. What an outage keeps it from, the supervisor releases."""
        self._pulse.shared.phase = Phase.KEEPING_BOOKS
        for held in self._held:
            self._close(held)
        with suppress(UnavailableError):
            self._commit_closed()
        self._held.clear()

    def _show_progress(self) -> None:
        tallies = [held.tally for held in self._held]
        self._pulse.shared.unrecorded_rows = sum(tally.finished for tally in tallies)
        self._pulse.shared.unrecorded_tokens = sum(t.prompt_tokens + t.completion_tokens for t in tallies)
