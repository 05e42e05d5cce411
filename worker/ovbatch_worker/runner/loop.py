"""The runner's loop: it claims shards, steps the engines and commits results."""

import gc
import logging
import os
import pkgutil
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache

from ovbatch_core.backend import Backend
from ovbatch_core.domain.jobs import Lease
from ovbatch_core.domain.requests import Request
from ovbatch_core.domain.rows import Row
from ovbatch_core.errors import DamagedError, ModelError, NotFoundError, UnavailableError
from ovbatch_core.storage.job_files import JobFiles
from ovbatch_worker.engines.accuracy import check_against_cpu
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.engines.memory import MemoryBudget
from ovbatch_worker.inference.executor import Executor
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.process.config import WorkerConfig
from ovbatch_worker.runner.auto.jobs import AutoJob
from ovbatch_worker.runner.calibration import Calibration, needs_calibration, read_sample
from ovbatch_worker.runner.claims import Claim, Claims
from ovbatch_worker.runner.direct_requests import DirectRequestHandler
from ovbatch_worker.runner.pace import Pace
from ovbatch_worker.runner.polling import POLL_SECONDS, Polling
from ovbatch_worker.runner.preload import Preloader
from ovbatch_worker.runner.shards import ActiveShard
from ovbatch_worker.shared_state import MAX_CLAIMS, Phase, RunnerState

log = logging.getLogger(__name__)

# How long a job whose files cannot be read is left to other workers.
_SKIP_SECONDS = 2.0
_IDLE_SECONDS = 0.02  # what a direct request or a message waits, at most, before an idle runner sees it
_REMEMBERED_AUTO_JOBS = 256


class Runner:
    def __init__(self, config: WorkerConfig, preloader: Preloader | None = None) -> None:
        # The prefix cache and the results are many live objects, which the collector would scan over and over.
        gc.set_threshold(50_000)
        self._config = config
        self._versions = [model.version for model in config.models]
        self._state = RunnerState(config.state_file)
        self._state.attach()
        self._executor = Executor(self._state.beat, lambda: self._state.during(Phase.LOADING))
        self._served = {(model.name, str(model.precision)): model for model in config.models}
        self._engines: dict[PreparedModel, ModelEngines] = {}
        self._auto_job = lru_cache(_REMEMBERED_AUTO_JOBS)(self._new_auto_job)
        self._preloader = preloader
        self._budget = preloader.budget if preloader else MemoryBudget(config.device.free_memory)
        self._pace = Pace()
        self._polling = Polling(self._state, has_broker=bool(config.settings.broker_url))
        self._direct_requests = DirectRequestHandler(config, self._executor, self._state, self._engines_for)
        self._job_id: str | None = None
        self._skipped_jobs: dict[str, float] = {}  # until when each is skipped
        self._storage_problem: str | None = None
        self._calibration: Calibration | None = None  # the latest
        self._waiting: ActiveShard | None = None  # for that calibration to end, or for an engine of its own

    def run(self) -> None:
        """Until the supervisor wants it to stop. A fault of the engine ends the process."""
        try:
            while not self._is_stopping:
                if not self._iterate():
                    self._state.phase = Phase.IDLE
                    time.sleep(_IDLE_SECONDS)
        except ModelError as error:
            self._state.give_up(str(error))
        except Exception as error:
            # After an exception no engine can be trusted. The supervisor finds the cause as it does for a crash.
            log.error("the engine failed: %s", _one_line(error))
            os._exit(1)
        self._commit_finished_rows()
        self._state.phase = Phase.IDLE

    @property
    def _is_stopping(self) -> bool:
        return self._state.is_stop_requested or self._state.has_given_up

    @cached_property
    def _backend(self) -> Backend:
        return Backend(self._config.settings)

    @cached_property
    def _claims(self) -> Claims:
        return Claims(self._backend, self._config, self._state, self._pace)

    def _iterate(self) -> bool:
        """Returns whether there is more to do."""
        self._state.phase, began = Phase.SYNCING, time.monotonic()
        try:
            self._sync_with_database()
        except UnavailableError as error:
            # Nothing is lost: the running rows go on, and finished ones stay in memory until they are committed.
            if str(error) != self._state.problem:
                log.warning("%s; trying again", error)
            self._state.problem, self._state.wants_message = str(error), False
            if not self._executor.is_busy:
                time.sleep(POLL_SECONDS)
                return True
        with self._state.during(Phase.COMPUTING):
            self._executor.step()
            for shard in self._claims.shards:
                shard.review_drafts()
        self._measure(time.monotonic() - began)
        self._report_progress()
        is_busy = bool(self._claims) or self._direct_requests.is_busy
        self._state.busy_rounds += is_busy
        return is_busy

    def _sync_with_database(self) -> None:
        polling, claims, had_outage = self._polling, self._claims, bool(self._state.problem and not self._skipped_jobs)
        if self._state.job_id is None and (polling.are_requests_due() or self._direct_requests.is_busy or had_outage):
            self._direct_requests.sync(self._backend.direct_requests, self._versions)
        if polling.take_job_notice():
            claims.make_way_for(self._state.top_priority)
        if polling.are_leases_due() or had_outage:
            claims.check()
        if claims.commit() or had_outage:
            polling.expect_work()
        self._report_progress()
        self._start_shards()
        self._state.problem = self._storage_problem if self._skipped_jobs and not claims else None
        self._state.beat()

    def _start_shards(self) -> None:
        """Before the engines drain, so that the device does not idle at a shard's end."""
        # Not in the loop, which would never end if storage took longer to fail than a job is skipped.
        for job_id in [job_id for job_id, end in self._skipped_jobs.items() if end <= time.monotonic()]:
            del self._skipped_jobs[job_id]
            self._polling.claim_now()
        self._submit_waiting()
        while self._has_room():
            if claim := self._claims.with_unstarted:
                self._start_next(claim)
                self._submit_waiting()
            elif len(self._claims) == MAX_CLAIMS:
                break
            elif not self._claim():
                self._state.wants_message = self._wants_message
                return
        self._state.wants_message = False

    def _has_room(self) -> bool:
        running = [shard for shard in self._claims.shards if not shard.is_closed]
        is_held_up = self._waiting or self._is_stopping or any(shard.lease.suspect for shard in running)
        return self._executor.has_capacity and len(running) < MAX_CLAIMS and not is_held_up

    @property
    def _wants_message(self) -> bool:
        """A worker that skips a job would only take that job's messages from the others."""
        return self._state.has_messages and not self._skipped_jobs

    def _claim(self) -> bool:
        if (job_id := self._state.job_id) != self._job_id:
            self._job_id = job_id
            self._polling.expect_work()
        offer = self._state.unanswered_offer
        if not (offer or self._polling.is_claim_due(wants_message=self._wants_message)):
            return False
        has_claimed = self._claims.claim(offer, job_id, self._skipped_jobs)
        if has_claimed or offer:
            self._polling.expect_work()
        else:
            self._polling.expect_no_work()
        return has_claimed

    def _start_next(self, claim: Claim) -> None:
        """Damaged input fails the job. An outage may be this worker's alone, so it only skips the job for a while."""
        lease = claim.unstarted[0]
        try:
            files = JobFiles(self._backend.storage, lease.job.id)
            rows = files.read_shard(lease)
            sample = read_sample(files, lease.job) if self._needs_sample(lease) else None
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
            # First, so that a lease is given up if an outage leaves it unknown whether it was narrowed.
            claim.unstarted.popleft()
            if narrowed := self._claims.narrow(claim, lease, rows):
                self._prepare(claim, *narrowed, sample)
            return
        self._claims.hand_back_unstarted(claim)

    def _prepare(self, claim: Claim, lease: Lease, rows: list[Row], sample: list[Request] | None) -> None:
        job, model = lease.job, lease.job.model or ""
        engines = self._engines_for(model, job.precision)
        auto_job = self._auto_job(job.id, model) if job.precision == "auto" else None
        is_embedded = self._config.job_id is not None
        self._waiting = ActiveShard(lease, rows, engines, self._executor, auto_job, is_embedded=is_embedded)
        claim.active.append(self._waiting)
        self._state.running_shards = [shard.lease.shard for shard in self._claims.shards if not shard.is_closed]
        if sample is not None:
            with self._state.during(Phase.COMPUTING):
                self._calibration = Calibration(lease.job, sample, engines, self._executor)

    def _needs_sample(self, lease: Lease) -> bool:
        return needs_calibration(lease) and not self._calibration_of(lease)

    def _calibration_of(self, lease: Lease) -> Calibration | None:
        return self._calibration if self._calibration and self._calibration.job.id == lease.job.id else None

    def _submit_waiting(self) -> None:
        if (shard := self._waiting) is None:
            return
        calibration = self._calibration_of(shard.lease)
        if shard.is_closed:  # it was lost or cancelled
            if calibration:
                calibration.cancel()
            self._calibration = self._waiting = None
            return
        # A shard that is suspected of a crash must run alone.
        if (shard.lease.suspect and len(self._claims) > 1) or (calibration and not calibration.is_done):
            return
        if calibration and needs_calibration(shard.lease):
            try:
                job = self._backend.jobs.store_label_bias(calibration.job.id, calibration.bias())
            except NotFoundError:
                return  # the shard of a deleted job is dropped at the next look at the leases
            shard.lease = replace(shard.lease, job=job)
        self._waiting = None
        with self._state.during(Phase.COMPUTING):
            shard.submit(calibration.answers if calibration else {})

    def _engines_for(self, model: str, precision: str) -> ModelEngines:
        """For `auto`, the exact ones."""
        return self._load(model, self._served[model, precision].prepared)

    def _new_auto_job(self, _job_id: str, model: str) -> AutoJob:
        draft = self._served[model, "auto"].draft
        try:
            return AutoJob(self._load(model, draft) if draft else None)
        except ModelError as error:  # on a GPU, 16 bits can overflow for this model
            job = AutoJob(None)
            job.give_up_drafts(error)
            return job

    def _load(self, model: str, prepared: PreparedModel) -> ModelEngines:
        if prepared not in self._engines:
            device = self._config.device
            with self._state.during(Phase.LOADING):
                try:
                    load = pkgutil.resolve_name(self._config.engines)
                    preloaded = self._preloader and self._preloader.engines_for(prepared, device)
                    engines = preloaded or load(prepared, device, self._budget)
                    engines.load_tokenizer()
                    if not device.is_cpu:
                        check_against_cpu(engines)
                except ModelError:
                    raise
                except Exception as error:
                    # No row is involved, so a new runner would only compile the model and fail again.
                    raise ModelError(f"cannot load {model} on {device.name}: {_one_line(error)}") from error
                self._engines[prepared] = engines
        return self._engines[prepared]

    def _commit_finished_rows(self) -> None:
        """Before stopping. If an outage prevents it, the supervisor releases the shards."""
        self._state.phase, self._state.wants_message = Phase.SYNCING, False
        with suppress(UnavailableError):
            self._claims.close_all()
            self._claims.commit()
            self._report_progress()

    def _measure(self, seconds: float) -> None:
        new_rows, new_tokens = Counter[str](), 0
        for shard in self._claims.shards:
            rows, tokens = shard.take_progress()
            new_rows[shard.lease.job.id] += rows
            new_tokens += tokens
        self._pace.record(seconds, new_rows, new_tokens)
        self._state.tokens_per_second = self._pace.tokens_per_second

    def _report_progress(self) -> None:
        progress = [shard.shown_progress for shard in self._claims.shards]
        self._state.report_uncommitted(sum(rows for rows, _ in progress), sum(tokens for _, tokens in progress))


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
