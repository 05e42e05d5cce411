"""The runner's loop: it claims shards, steps the engines and commits results, with or without Celery."""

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
from ovbatch_core.domain.requests import Request
from ovbatch_core.domain.rows import Row
from ovbatch_core.errors import DamagedError, ModelError, NotFoundError, UnavailableError
from ovbatch_core.storage.job_files import JobFiles
from ovbatch_worker.engines.accuracy import check_against_cpu
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.engines.memory import MemoryBudget
from ovbatch_worker.inference.executor import Executor
from ovbatch_worker.process.config import WorkerConfig
from ovbatch_worker.runner.calibration import Calibration, needs_calibration, read_sample
from ovbatch_worker.runner.direct_requests import DirectRequestHandler
from ovbatch_worker.runner.shards import ActiveShard
from ovbatch_worker.shared_state import Phase, RunnerState

log = logging.getLogger(__name__)

# Generation needs several shards to fill a batch. The bound limits what a crash costs, and how much one worker takes.
_MAX_SHARDS_HELD = 8
_POLL_SECONDS = 0.5
# How long a job whose files cannot be read is left to other workers.
_SKIP_SECONDS = 2.0
_IDLE_SECONDS = 0.02


class Runner:
    def __init__(self, config: WorkerConfig) -> None:
        # The prefix cache and the results are many live objects, which the collector would scan over and over.
        gc.set_threshold(50_000)
        self._config = config
        self._owner = config.worker_id
        self._versions = [model.version for model in config.models]
        self._state = RunnerState(config.state_file)
        self._state.attach()
        self._executor = Executor(self._state.beat, lambda: self._state.during(Phase.LOADING))
        self._engines: dict[tuple[str, str], ModelEngines] = {}
        self._budget = MemoryBudget(config.device.free_memory)
        self._shards: list[ActiveShard] = []
        self._direct_requests = DirectRequestHandler(self._owner, self._executor, self._state, self._engines_for)
        self._check_due_at = self._claim_due_at = 0.0
        self._job_id: str | None = None
        self._skipped_jobs: dict[str, float] = {}  # until when each is skipped
        self._storage_problem: str | None = None
        self._calibration: Calibration | None = None  # the latest
        self._waiting: ActiveShard | None = None  # for that calibration to end

    @property
    def is_stopping(self) -> bool:
        return self._state.is_stop_requested or self._state.has_given_up

    def work(self, *, was_notified: bool = True) -> None:
        """Returns when no work is left, or the supervisor wants it to stop. A fault of the engine ends the process."""
        if was_notified:
            self._claim_due_at = 0.0
        try:
            while not self.is_stopping and self._iterate():
                pass
        except ModelError as error:
            self._state.give_up(str(error))
        except Exception as error:
            # After an exception no engine can be trusted. The supervisor finds the cause as it does for a crash.
            log.error("the engine failed: %s", _one_line(error))
            os._exit(1)
        if self.is_stopping:
            self._commit_finished_rows()
        self._state.phase = Phase.IDLE

    @cached_property
    def _backend(self) -> Backend:
        return Backend(self._config.settings)

    def _iterate(self) -> bool:
        """Returns whether there is more to do."""
        self._state.phase = Phase.SYNCING
        try:
            self._sync_with_database()
        except UnavailableError as error:
            # Nothing is lost: the running rows go on, and finished ones stay in memory until they are committed.
            if str(error) != self._state.problem:
                log.warning("%s; trying again", error)
            self._state.problem = str(error)
            if not self._executor.is_busy:
                time.sleep(_POLL_SECONDS)
                return True
        with self._state.during(Phase.COMPUTING):
            self._executor.step()
        self._report_progress()
        is_busy = bool(self._shards) or self._direct_requests.is_busy
        if self._skipped_jobs and not is_busy:
            time.sleep(_IDLE_SECONDS)
        return is_busy or bool(self._skipped_jobs)

    def _sync_with_database(self) -> None:
        if self._state.job_id is None:
            self._direct_requests.sync(self._backend.direct_requests, self._versions)
        self._check_leases()
        self._commit_closed()
        self._finish_calibration()
        self._claim_shards()
        self._state.problem = self._storage_problem if self._skipped_jobs and not self._shards else None
        self._state.beat()

    def _check_leases(self) -> None:
        """Finds the shards that were taken away or deleted, and the jobs that were cancelled."""
        if time.monotonic() < self._check_due_at and not self._state.problem:
            return
        statuses = self._backend.shards.held_by(self._owner)
        self._check_due_at = time.monotonic() + _POLL_SECONDS
        for shard in list(self._shards):
            status = statuses.pop((shard.lease.shard, shard.lease.token), None)
            if status is not Status.IN_PROGRESS:
                shard.close()
            if status is None:
                _log_loss(shard.lease)
                self._drop(shard)
        # These are leases whose claim was cut short by an outage. The supervisor would renew them for ever.
        for shard_id, token in statuses:
            self._backend.shards.release(shard_id, token)

    def _claim_shards(self) -> None:
        """Claims before the engines drain, so that the device does not idle at a shard's end."""
        if (job_id := self._state.job_id) != self._job_id:
            self._job_id, self._claim_due_at = job_id, 0.0
        # Not in the loop, which would never end if storage took longer to fail than a job is skipped.
        if time.monotonic() >= self._claim_due_at:
            self._skipped_jobs = {job: end for job, end in self._skipped_jobs.items() if end > time.monotonic()}
        while self._executor.has_capacity and len(self._shards) < _MAX_SHARDS_HELD and not self.is_stopping:
            if (
                self._waiting
                or time.monotonic() < self._claim_due_at
                or any(shard.lease.suspect for shard in self._shards)
            ):
                return
            lease = self._backend.shards.claim(
                self._owner, self._versions, job_id=self._job_id, skip_jobs=self._skipped_jobs
            )
            if lease and lease.suspect and self._shards:
                # A shard suspected of a crash must run alone. It is still first in line when the others are done.
                self._backend.shards.release(lease.shard, lease.token)
                lease = None
            if lease is None:
                self._claim_due_at = time.monotonic() + _POLL_SECONDS
                return
            if not self._start(lease):
                self._backend.shards.release(lease.shard, lease.token)

    def _start(self, lease: Lease) -> bool:
        """Damaged input fails the job. An outage may be this worker's alone, so it only skips the job for a while."""
        try:
            files = JobFiles(self._backend.storage, lease.job.id)
            rows = files.read_shard(lease)
            sample = read_sample(files, lease.job) if needs_calibration(lease) else None
        except DamagedError as error:
            log.error("%s has failed: %s", lease.job.id, error)
            self._backend.jobs.fail(lease.job.id, str(error))
        except UnavailableError as error:
            if str(error) != self._storage_problem:
                log.warning("%s; trying again", error)
            self._storage_problem = str(error)
            self._skipped_jobs[lease.job.id] = time.monotonic() + _SKIP_SECONDS
            self._state.beat()
        else:
            self._run(lease, rows, sample)
            return True
        return False

    def _run(self, lease: Lease, rows: list[Row], sample: list[Request] | None) -> None:
        # A suspect shard is halved at each claim, which isolates the row that crashes the engine.
        kept = len(rows) // 2 if lease.suspect else self._backend.workers.fair_share(lease.job, len(rows))
        if 0 < kept < len(rows):
            numbers = [row.number for row in rows]
            if not self._backend.shards.split(lease, numbers[:kept], numbers[kept:]):
                return
            rows, lease = rows[:kept], replace(lease, rows=tuple(numbers[:kept]))
        engines = self._engines_for(lease.job.model or "", lease.job.precision)
        shard = ActiveShard(lease, rows, engines, self._executor)
        self._shards.append(shard)
        if sample is None:
            self._submit(shard)
        else:
            with self._state.during(Phase.COMPUTING):
                self._calibration, self._waiting = Calibration(lease.job, sample, engines, self._executor), shard

    def _finish_calibration(self) -> None:
        shard, calibration = self._waiting, self._calibration
        if shard and calibration and calibration.is_done:
            with suppress(NotFoundError):  # the shard of a deleted job is dropped at the next look at the leases
                job = self._backend.jobs.store_label_bias(calibration.job.id, calibration.bias())
                shard.lease, self._waiting = replace(shard.lease, job=job), None
                self._submit(shard)

    def _submit(self, shard: ActiveShard) -> None:
        calibration = self._calibration
        with self._state.during(Phase.COMPUTING):
            shard.submit(calibration.answers if calibration and calibration.job.id == shard.lease.job.id else {})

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
                    # No row is involved, so a new runner would only compile the model and fail again.
                    device = self._config.device.name
                    raise ModelError(f"cannot load {model} on {device}: {_one_line(error)}") from error
                self._engines[model, precision] = engines
        return self._engines[model, precision]

    def _commit_closed(self) -> None:
        for shard in [shard for shard in self._shards if shard.is_closed]:
            if not shard.commit(self._backend):
                _log_loss(shard.lease)
            elif (counts := shard.counts).finished and self._config.job_id is None:
                log.info("%s: recorded %d rows, %d of them failed", shard.lease.job.id, counts.finished, counts.failed)
            self._drop(shard)
            self._state.count_commit()

    def _drop(self, shard: ActiveShard) -> None:
        if shard is self._waiting and self._calibration:
            self._calibration.cancel()
            self._calibration = self._waiting = None
        self._shards.remove(shard)
        self._claim_due_at = 0.0
        self._report_progress()

    def _commit_finished_rows(self) -> None:
        """Before stopping. If an outage prevents it, the supervisor releases the shards."""
        self._state.phase = Phase.SYNCING
        for shard in self._shards:
            shard.close()
        with suppress(UnavailableError):
            self._commit_closed()

    def _report_progress(self) -> None:
        counts = [shard.counts for shard in self._shards]
        tokens = sum(each.prompt_tokens + each.completion_tokens for each in counts)
        self._state.report_uncommitted(sum(each.finished for each in counts), tokens)


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def _log_loss(lease: Lease) -> None:
    log.warning("%s: shard %d has lost its lease or its job, so its results are dropped", lease.job.id, lease.shard)
