"""A worker with a broker: Celery's main process is the supervisor, and its one pool child is the runner."""

import logging
import os
import signal
import threading
import time
from contextlib import suppress
from typing import Any

from celery import signals

from ovbatch_core.backend import Backend
from ovbatch_core.broker import Broker, queue_name
from ovbatch_core.errors import OvbatchError, UnavailableError
from ovbatch_worker.assignment import ASSIGNMENT_VARIABLE, Assignment
from ovbatch_worker.launcher import runner_variables
from ovbatch_worker.pulse import Phase
from ovbatch_worker.supervisor import GRACE_SECONDS, TICK_SECONDS, Supervisor

log = logging.getLogger(__name__)

_RECONCILE_SECONDS = 1.0
_WORKER_SETTINGS = {
    "include": ["ovbatch_worker.celery_task"],
    "worker_pool": "prefork",
    "worker_concurrency": 1,
    "worker_pool_start_method": "spawn",  # a fork of a process that has started OpenVINO hangs
    "worker_prefetch_multiplier": 1,
    "worker_proc_alive_timeout": 60,  # the default, 4 s, is too little for a start on a busy machine
    "worker_enable_remote_control": False,  # a stalled worker still answers it; health is judged by heartbeats
    # It touches only tasks that are acknowledged late, and ours is not. Left off, Celery warns at each outage.
    "worker_cancel_long_running_tasks_on_connection_loss": True,
    "worker_hijack_root_logger": False,
    "worker_redirect_stdouts": False,
    "broker_connection_retry_on_startup": True,
    "broker_connection_max_retries": None,
    "broker_channel_error_retry": True,
}


def serve_with_celery(backend: Backend, broker: Broker, assignment: Assignment) -> None:
    """Until SIGTERM or SIGINT."""
    os.environ[ASSIGNMENT_VARIABLE] = assignment.model_dump_json()
    os.environ.update(runner_variables())
    os.environ["C_FORCE_ROOT"] = "1"  # Celery's worry is about pickle, and only JSON is accepted here
    watch = _Watch(backend, broker, assignment)

    def ask_runner_to_stop(**_: Any) -> None:
        watch.supervisor.pulse.shared.stop_wanted = True  # Celery does not tell a running task of the shutdown

    signals.worker_shutting_down.connect(ask_runner_to_stop)
    signals.setup_logging.connect(_keep_our_logging)
    # An app of its own, since a publish must fail at once where a consumer must try for ever.
    app = Broker(assignment.settings.broker_url or "").app
    app.conf.update(_WORKER_SETTINGS)
    app.conf.broker_transport_options.pop("max_retries")
    queues = [queue_name(model.name, model.prepared.precision) for model in assignment.models]
    solitary = {"without_gossip": True, "without_mingle": True, "without_heartbeat": True}
    watch.start()
    try:
        worker = app.Worker(hostname=assignment.worker_id, queues=queues, quiet=True, **solitary)
        worker.start()
    finally:
        watch.finish()
    if worker.exitcode and not watch.supervisor.pulse.shared.stop_wanted:  # Celery logs its failure and returns
        raise OvbatchError("Celery stopped on the error above")


def _keep_our_logging(**_: Any) -> None:
    """With a receiver on this signal Celery leaves the loggers alone. Its tracebacks tell an operator nothing new."""

    def without_traceback(record: logging.LogRecord) -> bool:
        if record.name.startswith(("celery", "kombu")):
            record.exc_info = None
        return True

    for handler in logging.getLogger().handlers:
        handler.addFilter(without_traceback)


class _Watch(threading.Thread):
    """The supervisor's timer. It is a thread because Celery's own timer stands still while the broker is down."""

    def __init__(self, backend: Backend, broker: Broker, assignment: Assignment) -> None:
        super().__init__(daemon=True)
        self.supervisor = Supervisor(backend, assignment)
        self._backend = backend
        self._broker = broker
        self._assignment = assignment
        self._finished = threading.Event()
        self._failure: Exception | None = None

    def run(self) -> None:
        shared = self.supervisor.pulse.shared
        reconcile_at, kill_at = 0.0, float("inf")
        try:
            while not self._finished.wait(TICK_SECONDS):
                self.supervisor.tick()
                now = time.monotonic()
                if shared.stop_wanted:
                    kill_at = min(kill_at, now + GRACE_SECONDS)
                    if now >= kill_at:
                        self.supervisor.kill_runner()
                elif shared.phase == Phase.IDLE and now >= reconcile_at:
                    with suppress(UnavailableError):
                        self._reconcile()
                    reconcile_at = time.monotonic() + _RECONCILE_SECONDS
        except Exception as error:
            # Unwatched, the worker would hold leases that nobody renews.
            self._failure = error
            os.kill(os.getpid(), signal.SIGTERM)

    def finish(self) -> None:
        self._finished.set()
        self.join()
        self.supervisor.kill_runner()
        self.supervisor.sign_off()
        if self._failure:
            raise self._failure

    def _reconcile(self) -> None:
        """Publishes again for work that waits while this worker is idle, so that a lost message costs a second."""
        waiting = {(backlog.model, backlog.precision) for backlog in self._backend.workers.backlogs()}
        for version in (model.version for model in self._assignment.models):
            if (version.model, version.precision) in waiting or self._backend.direct_requests.open_to(
                self._assignment.worker_id, [version]
            ):
                self._broker.wake(version.model, version.precision)
