"""A worker's two other threads on Redis: one keeps its models' queues right, and one hears whether Redis works."""

import logging
import threading
import time
from contextlib import suppress

from ovbatch_core.backend import Backend
from ovbatch_core.broker import Broker, queue_name
from ovbatch_core.errors import UnavailableError
from ovbatch_core.work_queue import WorkQueue
from ovbatch_worker.process.config import WorkerConfig
from ovbatch_worker.process.supervisor import Supervisor

log = logging.getLogger(__name__)

_RECONCILE_SECONDS = 1.0
_RECONNECT_SECONDS = 0.5
_CONSUMER_SILENCE_SECONDS = 2.0


class Reconciler(threading.Thread):
    """Every worker tops its queues up, and one of each model also reconciles. No task waits for either."""

    def __init__(self, backend: Backend, broker: Broker, config: WorkerConfig, finished: threading.Event) -> None:
        super().__init__(daemon=True)
        self._broker = broker
        self._worker_id = config.worker_id
        self._finished = finished
        self._top_up_is_due = threading.Event()
        self._queues = {
            f"{queue_name(each.model, each.precision)}.{each.fingerprint}": WorkQueue(
                broker, backend.queued_shards, each.model, each.precision, each.fingerprint
            )
            for each in (model.version for model in config.models)
        }

    def top_up(self) -> None:
        self._top_up_is_due.set()

    def run(self) -> None:
        reconcile_at = 0.0
        while not self._finished.is_set():
            is_top_up_due = self._top_up_is_due.wait(max(reconcile_at - time.monotonic(), 0))
            self._top_up_is_due.clear()
            if is_round_due := time.monotonic() >= reconcile_at:
                reconcile_at = time.monotonic() + _RECONCILE_SECONDS
            with suppress(UnavailableError):  # other threads log the outages
                for name, queue in self._queues.items():
                    if is_round_due and self._broker.is_reconciler(self._worker_id, name):
                        queue.reconcile()
                    elif is_top_up_due:
                        queue.top_up()


class BrokerWatch(threading.Thread):
    """Relays notices, and has the runner poll the database whenever messages cannot reach it."""

    def __init__(self, broker: Broker, config: WorkerConfig, supervisor: Supervisor, finished: threading.Event) -> None:
        super().__init__(daemon=True)
        self._broker = broker
        self._models = [(model.name, model.precision) for model in config.models]
        self._supervisor = supervisor
        self._finished = finished
        self._consumer_seen_at = -_CONSUMER_SILENCE_SECONDS
        self._is_down = False

    def note_consumer(self) -> None:
        """Celery's loop calls it as long as it is connected."""
        self._consumer_seen_at = time.monotonic()

    def run(self) -> None:
        while not self._finished.is_set():
            try:
                for notice in self._broker.notices(self._models):
                    self._relay(notice)
            except UnavailableError as error:
                if not (self._is_down or self._finished.is_set()):
                    log.warning("%s; asking the database for work until it is back", error)
                self._is_down, self._supervisor.state.has_messages = True, False
                self._finished.wait(_RECONNECT_SECONDS)

    def _relay(self, notice: str | None) -> None:
        state = self._supervisor.state
        has_messages = time.monotonic() - self._consumer_seen_at < _CONSUMER_SILENCE_SECONDS
        may_have_missed_some = has_messages and not state.has_messages
        if may_have_missed_some and self._is_down:
            log.info("The broker %s is back.", self._broker.location)
            self._is_down = False
        state.has_messages = has_messages
        state.request_notices += notice == "requests"
        if notice == "jobs" or may_have_missed_some:
            self._supervisor.upkeep.prompt()
