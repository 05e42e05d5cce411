"""Runs planned requests: it hands their tasks to the engines, steps those, and reports each result."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from ovbatch_core.domain.results import Result
from ovbatch_core.errors import RowError
from ovbatch_worker.engines.base import Engine, Outcome, Task
from ovbatch_worker.engines.loader import ModelEngines, engine_kind
from ovbatch_worker.inference.assembler import assemble, summed
from ovbatch_worker.inference.plan import Plan

# While one engine has urgent tasks, the others get one step in this many.
_URGENT_SHARE = 32
# An engine keeps up to 100 bytes for each token of each task, so a large request goes in a part at a time.
_MAX_PENDING_TOKENS = 1_000_000
_MAX_PENDING_TASKS = 2048

OnDone = Callable[[Result | RowError, Sequence[Outcome]], None]


@dataclass(eq=False)
class ActiveRequest:
    plan: Plan
    engines: ModelEngines
    on_done: OnDone
    unsent: deque[Task]
    pending: dict[Task, Engine[Any]] = field(default_factory=dict)
    outcomes: dict[Task, Outcome] = field(default_factory=dict)


class Executor:
    def __init__(
        self,
        on_progress: Callable[[], None] = lambda: None,
        while_loading: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """The two hooks let a watchdog tell a hang from the slow loading of an engine."""
        self._on_progress = on_progress
        self._while_loading = while_loading
        self._by_task: dict[Task, ActiveRequest] = {}
        self._urgent: dict[Task, Engine[Any]] = {}
        self._engines: dict[Engine[Any], None] = {}  # those with tasks, as an ordered set
        self._deferred: list[ActiveRequest] = []  # their engine has no room until another is idle
        self._steps = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._by_task or self._deferred)

    @property
    def has_capacity(self) -> bool:
        return not self._deferred and all(engine.has_capacity for engine in self._engines)

    def submit(self, plan: Plan, engines: ModelEngines, on_done: OnDone) -> ActiveRequest:
        """`on_done` is called once, here or in a later step, unless the request is cancelled."""
        active = ActiveRequest(plan, engines, on_done, deque(plan.tasks))
        self._start(active)
        return active

    def _start(self, active: ActiveRequest) -> None:
        self._on_progress()
        if not active.unsent:
            self._finish_if_complete(active)
            return
        with self._while_loading():
            engine = active.engines.get_if_room(engine_kind(active.unsent[0]))  # all of its tasks are of one kind
        if engine is None:
            self._deferred.append(active)
        else:
            self._send(active, engine)

    def _send(self, active: ActiveRequest, engine: Engine[Any]) -> None:
        tokens = sum(len(task.tokens) for task in active.pending)
        try:
            while active.unsent and tokens < _MAX_PENDING_TOKENS and len(active.pending) < _MAX_PENDING_TASKS:
                task = active.unsent.popleft()
                tokens += len(task.tokens)
                engine.add(task)
                active.pending[task] = engine
                self._by_task[task] = active
                self._engines[engine] = None
                if task.is_urgent:
                    self._urgent[task] = engine
        except RowError as error:
            self._fail(active, error)

    def cancel(self, active: ActiveRequest) -> None:
        if active in self._deferred:
            self._deferred.remove(active)
        for task, engine in list(active.pending.items()):
            engine.cancel(task)
            self._forget(task)
            if not engine.is_busy:
                self._engines.pop(engine, None)

    def step(self) -> None:
        """One step of each engine that has work."""
        if not self._by_task:
            deferred, self._deferred = self._deferred, []
            for active in deferred:
                self._start(active)
        self._steps += 1
        urgent = set(self._urgent.values()) if self._steps % _URGENT_SHARE else set()
        for engine in list(self._engines):
            if engine.is_busy and (not urgent or engine in urgent):
                self._collect(engine)
                self._on_progress()
            if not engine.is_busy:
                self._engines.pop(engine, None)

    def _collect(self, engine: Engine[Any]) -> None:
        # All finished tasks are removed first, because one that failed cancels the rest of its request.
        errors: dict[ActiveRequest, RowError | None] = {}
        for task, outcome in engine.step():
            active = self._forget(task)
            if isinstance(outcome, RowError):
                errors[active] = outcome
            else:
                active.outcomes[task] = summed(active.plan, outcome)
                errors.setdefault(active)
        for active, error in errors.items():
            if error:
                self._fail(active, error)
            elif active.unsent:
                self._send(active, engine)
            else:
                self._finish_if_complete(active)

    def _forget(self, task: Task) -> ActiveRequest:
        active = self._by_task.pop(task)
        del active.pending[task]
        self._urgent.pop(task, None)
        return active

    def _finish_if_complete(self, active: ActiveRequest) -> None:
        if active.pending:
            return
        try:
            result = assemble(active.plan, active.outcomes)
        except RowError as error:
            self._fail(active, error)
        else:
            active.on_done(result, [active.outcomes[task] for task in active.plan.tasks])

    def _fail(self, active: ActiveRequest, error: RowError) -> None:
        self.cancel(active)
        active.on_done(error, ())
