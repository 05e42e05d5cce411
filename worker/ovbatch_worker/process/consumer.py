"""Celery, as threads of the supervisor. A task passes its message's shard to the runner, and ends with the commit."""

import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import bootsteps
from celery.app.trace import setup_worker_optimizations
from celery.worker import state as celery_state
from celery.worker.consumer import Consumer as CeleryConsumer

from ovbatch_core.backend import Backend
from ovbatch_core.broker import WORK_TASK, Broker, queue_name
from ovbatch_core.errors import OvbatchError
from ovbatch_worker.process.config import WorkerConfig
from ovbatch_worker.process.reconciler import BrokerWatch, Reconciler
from ovbatch_worker.process.supervisor import Supervisor
from ovbatch_worker.shared_state import MAX_CLAIMS

_STOP_SECONDS = 1.0
_RECHECK_SECONDS = 0.5
_WORKER_SETTINGS = {
    "worker_pool": "threads",
    "worker_concurrency": MAX_CLAIMS + 1,
    "worker_send_task_events": True,
    # It affects only tasks that are acknowledged late, and ours is not. Left off, Celery warns at each outage.
    "worker_cancel_long_running_tasks_on_connection_loss": True,
    "broker_connection_retry_on_startup": True,
    "broker_channel_error_retry": True,
}


class Consumer:
    def __init__(self, backend: Backend, broker: Broker, config: WorkerConfig, supervisor: Supervisor) -> None:
        self._config = config
        self._state = supervisor.state
        self._finished = threading.Event()
        self._reconciler = Reconciler(backend, broker, config, self._finished)
        self._watch = BrokerWatch(broker, config, supervisor, self._finished)
        self._celery = threading.Thread(target=self._consume, daemon=True)
        self._one_offer_at_a_time = threading.Lock()
        self._tasks_with_leases: set[str] = set()
        self._was_shut_down = False
        # Threads that polled would take processor time from the engine, so `tick` wakes them when there is news.
        self._news = threading.Condition()
        self._seen: object = None
        self._celerys_end, self._own_end = socket.socketpair()
        self._own_end.setblocking(False)

    def __enter__(self) -> "Consumer":
        # They repeat, with tracebacks, what BrokerWatch says in one line. A failure of Celery itself is critical.
        for name in ("celery.worker.consumer", "celery.worker.pidbox", "celery.events", "kombu"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        for thread in (self._celery, self._reconciler, self._watch):
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        celery_state.should_stop = 0
        self._wake()
        self._celery.join(_STOP_SECONDS)  # for its last events. With Redis down it would take longer, to no purpose.

    def tick(self) -> None:
        """Call it with the supervisor's."""
        seen, self._seen = self._seen, (self._has_room(), self._state.offer_changes)
        if seen != self._seen:
            self._wake()

    def has_ended(self) -> bool:
        """Whether `celery control shutdown` has stopped it. It raises if a thread has failed."""
        is_consuming = self._celery.is_alive()
        if not (self._reconciler.is_alive() and self._watch.is_alive() and (is_consuming or self._was_shut_down)):
            raise OvbatchError("the worker stopped on the error above")
        return not is_consuming

    def _wake(self) -> None:
        with self._news:
            self._news.notify_all()
        with suppress(BlockingIOError):
            self._own_end.send(b"!")

    def _consume(self) -> None:
        # An app of its own, since a publish must fail at once where a consumer must try for ever.
        app = Broker(self._config.settings.broker_url or "").app
        app.conf.update(_WORKER_SETTINGS)
        # No message has to be restored, since a lost one does no harm. So an acknowledgement needs no Redis.
        app.conf.broker_transport_options["ack_emulation"] = False

        def work(task: Any, shard: int | None = None, _job_id: str | None = None) -> list[int]:
            return self._work(task.request.id, shard)

        app.task(work, name=WORK_TASK, bind=True, shared=False)
        app.steps["consumer"].add(_flow_control(self._has_room, self._celerys_end, self._watch.note_consumer))
        hostname = f"ovbatch@{self._config.worker_id}"
        setup_worker_optimizations(app, hostname)  # as `celery worker` does; by it the pool's threads find the task
        worker = app.WorkController(
            hostname=hostname,
            queues=[queue_name(model.name, model.precision) for model in self._config.models],
            consumer_cls=_PromptConsumer,
            without_gossip=True,
            without_mingle=True,
        )
        worker.start()
        self._was_shut_down = not worker.exitcode

    def _has_room(self) -> bool:
        """A message stays in Redis, for any worker, until this runner can start it."""
        return self._state.wants_message and len(celery_state.reserved_requests) <= len(self._tasks_with_leases)

    def _work(self, task_id: str, shard: int | None) -> list[int]:
        """Returns the shards that it leased: none if the message was stale or repeated."""
        state = self._state
        with self._one_offer_at_a_time:
            offer = state.offer(shard if type(shard) is int else None)
            self._wait_while(lambda: state.answer_to(offer) is None)
            leased = state.answer_to(offer) or []
        if leased:
            celery_state.requests[task_id].kwargs["leased"] = leased  # for `celery inspect active`
            self._tasks_with_leases.add(task_id)
            self._reconciler.top_up()
            self._wait_while(partial(state.is_open, offer))
            self._reconciler.top_up()
            self._tasks_with_leases.remove(task_id)
        return leased

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        with self._news:
            while condition() and not self._finished.is_set():
                self._news.wait(_RECHECK_SECONDS)


class _PromptConsumer(CeleryConsumer):  # type: ignore[misc]
    def ensure_connected(self, connection: Any) -> Any:
        """Celery's own pauses between attempts grow to half a minute."""
        pauses = {"interval_start": 0.5, "interval_step": 0, "interval_max": 0.5}
        return connection.ensure_connection(max_retries=None, callback=celery_state.maybe_shutdown, **pauses)


def _flow_control(has_room: Callable[[], bool], wake_up: socket.socket, on_tick: Callable[[], None]) -> type:
    class FlowControl(bootsteps.StartStopStep):  # type: ignore[misc]
        requires = ("celery.worker.consumer.tasks:Tasks",)

        def start(self, consumer: Any) -> None:
            # Celery's own `worker_disable_prefetch` replaces this method too, but by a fixed number of tasks.
            consumer.task_consumer.channel.qos.can_consume = has_room
            # Celery asks it whenever its loop turns. Both of these turn it, and end with the connection.
            consumer.hub.add_reader(wake_up, wake_up.recv, 4096)
            consumer.hub.call_repeatedly(_RECHECK_SECONDS, on_tick)

    return FlowControl
