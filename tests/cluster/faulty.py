"""A real worker whose engines misbehave on request: `python -m tests.cluster.faulty MODEL`.

Marks in a row's text make the engine crash, hang, or hold the row back until the file `open` exists in the
working directory. The files `die-before-commit` and `freeze-before-commit` strike after the next result
file is written, and `fail-after-change` after the next commit, split or release has gone through.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from ovbatch_core.db.shards import Shards
from ovbatch_core.errors import OvbatchError, UnavailableError
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.runner.polling import Polling

CRASH, HANG, HOLD = "#", "%", "~"
PACE = "FAULTY_STEP_SECONDS"
ONLY_MESSAGES = "FAULTY_ONLY_MESSAGES"

# A runner also asks the database, as it starts and when a message is late. A shard that it gets so is no Celery task.
if ONLY_MESSAGES in os.environ:
    Polling.is_claim_due = lambda self, wants_message: False


class FaultyEngine:
    def __init__(self, engine, tokenizer):
        self._engine = engine
        self._marks = {mark: tokenizer.encode(mark)[0] for mark in (CRASH, HANG, HOLD)}
        self._held = {}

    @property
    def is_busy(self):
        return self._engine.is_busy or bool(self._held)

    @property
    def has_capacity(self):
        return self._engine.has_capacity

    def add(self, task):
        if marks := [mark for mark, token in self._marks.items() if token in task.tokens]:
            self._held[task] = marks[0]
        else:
            self._engine.add(task)

    def cancel(self, task):
        if not self._held.pop(task, None):
            self._engine.cancel(task)

    def step(self):
        time.sleep(float(os.environ.get(PACE, 0)))
        if CRASH in self._held.values():
            os.kill(os.getpid(), signal.SIGSEGV)
        if HANG in self._held.values():
            time.sleep(3600)
        while self._held and Path("open").exists():
            self._engine.add(self._held.popitem()[0])
        if self._engine.is_busy:
            return self._engine.step()
        Path(f"holding-{os.getppid()}").touch()
        time.sleep(0.02)
        return []


class FaultyEngines(ModelEngines):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        commit, settle = Shards.commit, Shards._settle

        def commit_or_die(*arguments):
            with suppress(FileNotFoundError):
                Path("die-before-commit").unlink()
                os._exit(1)
            with suppress(FileNotFoundError):
                Path("freeze-before-commit").unlink()
                for pid in (os.getppid(), os.getpid()):
                    os.kill(pid, signal.SIGSTOP)
            return commit(*arguments)

        def settle_or_fail(*arguments):
            with suppress(FileNotFoundError):
                Path("fail-after-change").unlink()
                raise UnavailableError("the database's answer was lost")
            return settle(*arguments)

        Shards.commit, Shards._settle = commit_or_die, settle_or_fail

    def build(self, kind, cache_tokens):
        return FaultyEngine(super().build(kind, cache_tokens), self.tokenizer)


def main(model):
    from ovbatch_core.backend import Backend
    from ovbatch_core.logs import start_logging
    from ovbatch_core.settings import read_settings
    from ovbatch_worker.engines.device import Device
    from ovbatch_worker.process.main import prepare_worker, serve

    start_logging(is_service=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        Backend(read_settings()) as backend,
        prepare_worker(backend, [("tiny", model, "exact")], Device(threads=1)) as config,
    ):
        serve(backend, config.model_copy(update={"engines": "tests.cluster.faulty:FaultyEngines"}))


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except (OvbatchError, KeyboardInterrupt) as error:  # as the command ends
        sys.exit(f"error: {error}")
