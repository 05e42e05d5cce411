"""The one Celery task, as the pool's child runs it."""

import os
import signal
from functools import cache
from typing import TYPE_CHECKING, Any

from celery import shared_task, signals

from ovbatch_core.broker import WORK_TASK
from ovbatch_core.logs import start_logging
from ovbatch_worker.assignment import ASSIGNMENT_VARIABLE, Assignment

if TYPE_CHECKING:
    from ovbatch_worker.runner import Runner


@cache
def _runner() -> "Runner":
    """It outlives the task, and with it the loaded models and their caches."""
    from ovbatch_worker.runner import Runner  # not at the top: Celery's main process imports this module too

    return Runner(Assignment.model_validate_json(os.environ[ASSIGNMENT_VARIABLE]))


def work() -> None:
    """The message is acknowledged before this starts, so however long it runs, Redis never delivers it again."""
    # A signal to the whole process group reaches the child too; the supervisor then stops it in good order.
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
