"""The runner: it claims work, keeps the engines fed, and records results. It is the same under Celery."""

import gc
import logging
import os
import pkgutil
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from ovbatch_core.backend import Backend
from ovbatch_core.domain.jobs import Lease, Status
from ovbatch_core.domain.rows import Row
from ovbatch_core.errors import DamagedError, ModelError, UnavailableError
from ovbatch_core.storage.job_files import JobFiles
from ovbatch_worker.engines.accuracy import check_against_cpu
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.engines.memory import MemoryBudget
from ovbatch_worker.inference.executor import Executor
from ovbatch_worker.process.config import WorkerConfig
from ovbatch_worker.runner.direct_requests import DirectRequestHandler
from ovbatch_worker.runner.shards import ActiveShard
from ovbatch_worker.shared_state import Phase, RunnerState

log = logging.getLogger(__name__)

# Generation needs several shards to fill a batch. The bound limits what a crash costs, and what one worker hoards.
MAX_SHARDS_HELD = 8
_POLL_SECONDS = 0.5
# How long a job whose files are out of reach is left to other workers.
_PASS_OVER_SECONDS = 2.0
_IDLE_SECONDS = 0.02


class Runner:
    def __init__(self, config: WorkerConfig) -> None:
        # The tree and the results in hand are many live objects, which the collector would walk over and over.
        gc.set_threshold(50_000)
        self._config = config
        self._owner = config.worker_id
        self._versions = [model.version for model in config.models]
        self._state = RunnerState(config.state_file)
        self._state.attach()
        self._executor = Executor(self._state)
        self._engines: dict[tuple[str, str], ModelEngines] = {}
        self._budget = MemoryBudget(config.device.free_memory)
        self._shards: list[ActiveShard] = []
        self._direct_requests = DirectRequestHandler(self._owner, self._executor, self._state, self._engines_for)
        self._check_due_at = self._claim_due_at = 0.0
        self._job_id: str | None = None
        self._passed_over: dict[str, float] = {}  # until when, by job
        self._storage_problem: str | None = None

    @property
    def is_stopping(self) -> bool:
        return bool(self._state.shared.stop_wanted or self._state.shared.has_given_up)

    def work(self, *, is_woken: bool = True) -> None:
        """Returns when no work is left, or the supervisor wants it to stop. A fault of the engine ends the process."""
        if is_woken:
            self._claim_due_at = 0.0
        try:
            while not self.is_stopping and self._turn():
                pass
        except ModelError as error:
            self._state.problem = str(error)
            self._state.shared.has_given_up = True
        except Exception as error:
            # After an exception no engine can be trusted. The supervisor finds the cause as it does for a crash.
            log.error("the engine failed: %s", _one_line(error))
            os._exit(1)
        if self.is_stopping:
            self._hand_back()
        self._state.shared.phase = Phase.IDLE

    @cached_property
    def _backend(self) -> Backend:
        return Backend(self._config.settings)

    def _turn(self) -> bool:
        """Returns whether there is more to do."""
        self._state.shared.phase = Phase.SYNCING
        try:
            self._sync_with_database()
        except UnavailableError as error:
            # Nothing is lost: the rows in flight go on, and finished ones stay in memory until they are recorded.
            if str(error) != self._state.problem:
                log.warning("%s; trying again", error)
            self._state.problem = str(error)
            if not self._executor.is_busy:
                time.sleep(_POLL_SECONDS)
                return True
        with self._state.during(Phase.COMPUTING):
            self._executor.step()
        self._show_progress()
        is_busy = bool(self._shards) or self._direct_requests.is_busy
        if self._passed_over and not is_busy:
            time.sleep(_IDLE_SECONDS)
        return is_busy or bool(self._passed_over)

    def _sync_with_database(self) -> None:
        if self._state.job_id is None:
            self._direct_requests.tend(self._backend.direct_requests, self._versions)
        self._check_leases()
        self._record_closed()
        self._claim_enough()
        self._state.problem = self._storage_problem if self._passed_over and not self._shards else None
        self._state.beat()

    def _check_leases(self) -> None:
        """Finds the shards that were taken away or deleted, and the jobs that were cancelled."""
        if time.monotonic() < self._check_due_at and not self._state.problem:
            return
        statuses = self._backend.shards.held_by(self._owner)
        self._check_due_at = time.monotonic() + _POLL_SECONDS
        for work in list(self._shards):
            status = statuses.pop((work.lease.shard, work.lease.token), None)
            if status is not Status.IN_PROGRESS:
                work.close()
            if status is None:
                _log_loss(work.lease)
                self._drop(work)
        # These are leases whose claim was cut short by an outage. The supervisor would renew them for ever.
        for shard, token in statuses:
            self._backend.shards.release(shard, token)

    def _claim_enough(self) -> None:
        """Claims before the engines drain, so that the device does not idle at a shard's end."""
        if (job_id := self._state.job_id) != self._job_id:
            self._job_id, self._claim_due_at = job_id, 0.0
        # Not in the loop, which would never end if storage took longer to fail than a job is passed over.
        if time.monotonic() >= self._claim_due_at:
            self._passed_over = {job: end for job, end in self._passed_over.items() if end > time.monotonic()}
        while self._executor.has_capacity and len(self._shards) < MAX_SHARDS_HELD and not self.is_stopping:
            if time.monotonic() < self._claim_due_at or any(work.lease.suspect for work in self._shards):
                return
            lease = self._backend.shards.claim(
                self._owner, self._versions, job_id=self._job_id, passing_over=self._passed_over
            )
            if lease and lease.suspect and self._shards:
                # It must run alone, or its crash would take others with it. It is still first when they are done.
                self._backend.shards.release(lease.shard, lease.token)
                lease = None
            if lease is None:
                self._claim_due_at = time.monotonic() + _POLL_SECONDS
                return
            if rows := self._read(lease):
                self._start(lease, rows)
            else:
                self._backend.shards.release(lease.shard, lease.token)

    def _read(self, lease: Lease) -> list[Row] | None:
        """Damage fails the job. An outage may be this worker's alone, so it only turns to other jobs for a while."""
        try:
            return JobFiles(self._backend.storage, lease.job.id).read_shard(lease)
        except DamagedError as error:
            log.error("%s has failed: %s", lease.job.id, error)
            self._backend.jobs.fail(lease.job.id, str(error))
        except UnavailableError as error:
            if str(error) != self._storage_problem:
                log.warning("%s; trying again", error)
            self._storage_problem = str(error)
            self._passed_over[lease.job.id] = time.monotonic() + _PASS_OVER_SECONDS
            self._state.beat()
        return None

    def _start(self, lease: Lease, rows: list[Row]) -> None:
        # A suspect is halved at each claim, which closes in on a row that kills the engine.
        kept = len(rows) // 2 if lease.suspect else self._backend.workers.fair_share(lease.job, len(rows))
        if 0 < kept < len(rows):
            numbers = [row.number for row in rows]
            if not self._backend.shards.split(lease, numbers[:kept], numbers[kept:]):
                return
            rows, lease = rows[:kept], replace(lease, rows=tuple(numbers[:kept]))
        work = ActiveShard(lease, rows, self._engines_for(lease.job.model or "", lease.job.precision), self._executor)
        self._shards.append(work)
        with self._state.during(Phase.COMPUTING):
            work.launch()

    def _engines_for(self, model: str, precision: str) -> ModelEngines:
        if (model, precision) not in self._engines:
            served = next(m for m in self._config.models if (m.name, m.prepared.precision) == (model, precision))
            with self._state.during(Phase.LOADING):
                try:
                    load = pkgutil.resolve_name(self._config.engines)
                    engines = load(served.prepared, self._config.device, self._budget)
                    if not self._config.device.is_cpu:
                        check_against_cpu(engines)
                except ModelError:
                    raise
                except Exception as error:
                    # No row has been near it, so a new runner would only compile the model and fail again.
                    device = self._config.device.name
                    raise ModelError(f"cannot load {model} on {device}: {_one_line(error)}") from error
                self._engines[model, precision] = engines
        return self._engines[model, precision]

    def _record_closed(self) -> None:
        for work in [work for work in self._shards if work.is_closed]:
            if not work.record(self._backend):
                _log_loss(work.lease)
            elif work.tally.finished and self._config.job_id is None:
                log.info(
                    "%s: recorded %d rows, %d of them failed", work.lease.job.id, work.tally.finished, work.tally.failed
                )
            self._drop(work)
            self._state.shared.commits += 1

    def _drop(self, work: ActiveShard) -> None:
        self._shards.remove(work)
        self._claim_due_at = 0.0
        self._show_progress()

    def _hand_back(self) -> None:
        """Records the rows that are finished. What an outage keeps it from, the supervisor releases."""
        self._state.shared.phase = Phase.SYNCING
        for work in self._shards:
            work.close()
        with suppress(UnavailableError):
            self._record_closed()

    def _show_progress(self) -> None:
        tallies = [work.tally for work in self._shards]
        self._state.shared.unrecorded_rows = sum(tally.finished for tally in tallies)
        self._state.shared.unrecorded_tokens = sum(tally.prompt_tokens + tally.completion_tokens for tally in tallies)


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def _log_loss(lease: Lease) -> None:
    log.warning("%s: shard %d has lost its lease or its job, so its results are dropped", lease.job.id, lease.shard)
