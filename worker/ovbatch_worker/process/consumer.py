"""A worker with a broker: Celery's main process is the supervisor, and its one pool child is the runner."""

import logging
import os
import pkgutil
import signal
import threading
import time
from contextlib import suppress
from functools import cache
from typing import Any

from celery import shared_task, signals

from ovbatch_core.backend import Backend
from ovbatch_core.broker import WORK_TASK, Broker, queue_name
from ovbatch_core.errors import OvbatchError, UnavailableError
from ovbatch_core.logs import start_logging
from ovbatch_worker.process.config import CONFIG_VARIABLE, WorkerConfig
from ovbatch_worker.process.spawn import runner_environment
from ovbatch_worker.process.supervisor import GRACE_SECONDS, TICK_SECONDS, Supervisor
from ovbatch_worker.shared_state import Phase

_RECONCILE_SECONDS = 1.0
_WORKER_SETTINGS = {
    "include": ["ovbatch_worker.process.consumer"],
    "worker_pool": "prefork",
    "worker_concurrency": 1,
    "worker_pool_start_method": "spawn",  # a fork of a process that has started OpenVINO hangs
    "worker_prefetch_multiplier": 1,
    "worker_proc_alive_timeout": 60,  # the default, 4 s, is too little for a start on a busy machine
    "worker_enable_remote_control": False,  # a stalled worker still answers it; health is judged by heartbeats
    # It affects only tasks that are acknowledged late, and ours is not. Left off, Celery warns at each outage.
    "worker_cancel_long_running_tasks_on_connection_loss": True,
    "worker_hijack_root_logger": False,
    "worker_redirect_stdouts": False,
    "broker_connection_retry_on_startup": True,
    "broker_connection_max_retries": None,
    "broker_channel_error_retry": True,
}


def serve_with_celery(backend: Backend, broker: Broker, config: WorkerConfig) -> None:
    """Until SIGTERM or SIGINT."""
    os.environ[CONFIG_VARIABLE] = config.model_dump_json()
    os.environ.update(runner_environment())
    os.environ["C_FORCE_ROOT"] = "1"  # Celery's warning is about pickle, and only JSON is accepted here
    supervision = _SupervisorThread(backend, broker, config)
    state = supervision.supervisor.state

    def ask_runner_to_stop(**_: Any) -> None:
        state.request_stop()  # Celery does not tell a running task of the shutdown

    signals.worker_shutting_down.connect(ask_runner_to_stop)
    signals.setup_logging.connect(_keep_our_logging)
    # An app of its own, since a publish must fail at once where a consumer must try for ever.
    app = Broker(config.settings.broker_url or "").app
    app.conf.update(_WORKER_SETTINGS)
    app.conf.broker_transport_options.pop("max_retries")
    # An acknowledgement that fails in an outage keeps its prefetch slot, and the worker never takes a message again.
    # Without the emulation it needs no Redis. No message has to be restored, since a lost one does no harm.
    app.conf.broker_transport_options["ack_emulation"] = False
    queues = [queue_name(model.name, model.prepared.precision) for model in config.models]
    no_peer_traffic = {"without_gossip": True, "without_mingle": True, "without_heartbeat": True}
    supervision.start()
    try:
        worker = app.Worker(hostname=config.worker_id, queues=queues, quiet=True, **no_peer_traffic)
        worker.start()
    finally:
        supervision.finish()
    if worker.exitcode and not state.is_stop_requested:  # Celery logs its failure and returns
        raise OvbatchError("Celery stopped on the error above")


def _keep_our_logging(**_: Any) -> None:
    """With a receiver on this signal Celery leaves the loggers alone. Its tracebacks tell an operator nothing new."""

    def without_traceback(record: logging.LogRecord) -> bool:
        if record.name.startswith(("celery", "kombu")):
            record.exc_info = None
        return True

    for handler in logging.getLogger().handlers:
        handler.addFilter(without_traceback)


class _SupervisorThread(threading.Thread):
    """Ticks the supervisor. Celery's own timer would not do, since it stops while the broker is down."""

    def __init__(self, backend: Backend, broker: Broker, config: WorkerConfig) -> None:
        super().__init__(daemon=True)
        self.supervisor = Supervisor(backend, config)
        self._backend = backend
        self._broker = broker
        self._config = config
        self._finished = threading.Event()
        self._failure: Exception | None = None

    def run(self) -> None:
        state = self.supervisor.state
        reconcile_at, kill_at = 0.0, float("inf")
        try:
            while not self._finished.wait(TICK_SECONDS):
                self.supervisor.tick()
                now = time.monotonic()
                if state.is_stop_requested:
                    kill_at = min(kill_at, now + GRACE_SECONDS)
                    if now >= kill_at:
                        self.supervisor.kill_runner()
                elif state.phase == Phase.IDLE and now >= reconcile_at:
                    with suppress(UnavailableError):
                        self._reconcile()
                    reconcile_at = time.monotonic() + _RECONCILE_SECONDS
        except Exception as error:
            # Without its supervisor, the worker would hold leases that nobody renews.
            self._failure = error
            os.kill(os.getpid(), signal.SIGTERM)

    def finish(self) -> None:
        self._finished.set()
        self.join()
        self.supervisor.kill_runner()
        self.supervisor.deregister()
        if self._failure:
            raise self._failure

    def _reconcile(self) -> None:
        """Publishes again for work that waits while this worker is idle, so that a lost message costs a second."""
        waiting = {(backlog.model, backlog.precision) for backlog in self._backend.workers.backlogs()}
        for version in (model.version for model in self._config.models):
            if (version.model, version.precision) in waiting or self._backend.direct_requests.available_to(
                self._config.worker_id, [version]
            ):
                self._broker.wake(version.model, version.precision)


@cache
def _runner() -> Any:
    """The pool child's runner. It outlives each task, so the models and their caches stay loaded."""
    runner = pkgutil.resolve_name("ovbatch_worker.runner.loop:Runner")  # Celery's main process never imports it
    return runner(WorkerConfig.model_validate_json(os.environ[CONFIG_VARIABLE]))


def work() -> None:
    """The Celery task. Its message is acknowledged first, so however long it runs, Redis never delivers it again."""
    # A signal to the whole process group reaches the child too; the supervisor then stops it gracefully.
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        _runner().work()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _start_logging(**_: Any) -> None:
    start_logging(is_service=True)


shared_task(name=WORK_TASK)(work)
signals.worker_process_init.connect(_start_logging)
