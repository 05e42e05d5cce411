"""Requests in flight: each goes into the engines as tasks, and comes back as one answer."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ovbatch_core.domain.results import Result
from ovbatch_core.errors import RowError
from ovbatch_worker.answers import assemble, summed
from ovbatch_worker.engines.model_engines import ModelEngines, engine_kind
from ovbatch_worker.engines.tasks import Engine, Outcome, Task
from ovbatch_worker.plans import Plan
from ovbatch_worker.pulse import Phase, Pulse
from ovbatch_worker.reasoning import with_preamble

# While one engine has urgent tasks, the others get one step in this many.
_URGENT_SHARE = 32
# An engine keeps up to 100 bytes for each token of each task, so a large request goes in a part at a time.
_MOST_PENDING_TOKENS = 1_000_000
_MOST_PENDING_TASKS = 2048


@dataclass(eq=False)
class Flight:
    plan: Plan
    engines: ModelEngines
    land: Callable[[Result | RowError, Sequence[Outcome]], None]
    unsent: deque[Task] = field(default_factory=deque)
    pending: dict[Task, Engine[Any]] = field(default_factory=dict)
    outcomes: dict[Task, Outcome] = field(default_factory=dict)


class Flights:
    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse
        self._by_task: dict[Task, Flight] = {}
        self._urgent: dict[Task, Engine[Any]] = {}
        self._engines: dict[Engine[Any], None] = {}  # those with tasks, as an ordered set
        self._grounded: list[Flight] = []  # their engine has no room until another is idle
        self._steps = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._by_task or self._grounded)

    @property
    def is_hungry(self) -> bool:
        return not self._grounded and all(engine.is_hungry for engine in self._engines)

    def launch(self, flight: Flight) -> None:
        self._pulse.beat()
        flight.plan = with_preamble(flight.plan, flight.engines.tokenizer)
        tasks = flight.plan.tasks
        if not tasks:
            self._land_if_complete(flight)
            return
        with self._pulse.during(Phase.LOADING):
            engine = flight.engines.get_if_room(engine_kind(tasks[0]))  # a request's tasks are all of one kind
        if engine is None:
            self._grounded.append(flight)
            return
        flight.unsent = deque(tasks)
        self._send(flight, engine)

    def _send(self, flight: Flight, engine: Engine[Any]) -> None:
        tokens = sum(len(task.tokens) for task in flight.pending)
        try:
            while flight.unsent and tokens < _MOST_PENDING_TOKENS and len(flight.pending) < _MOST_PENDING_TASKS:
                task = flight.unsent.popleft()
                tokens += len(task.tokens)
                engine.add(task)
                flight.pending[task] = engine
                self._by_task[task] = flight
                self._engines[engine] = None
                if task.is_urgent:
                    self._urgent[task] = engine
        except RowError as error:
            self._fail(flight, error)

    def cancel(self, flight: Flight) -> None:
        if flight in self._grounded:
            self._grounded.remove(flight)
        for task, engine in list(flight.pending.items()):
            engine.cancel(task)
            self._forget(task)
            if not engine.is_busy:
                self._engines.pop(engine, None)

    def step(self) -> None:
        """One step of each engine that has work."""
        if not self._by_task:
            grounded, self._grounded = self._grounded, []
            for flight in grounded:
                self.launch(flight)
        self._steps += 1
        hurried = set(self._urgent.values()) if self._steps % _URGENT_SHARE else set()
        for engine in list(self._engines):
            if engine.is_busy and (not hurried or engine in hurried):
                self._collect(engine)
                self._pulse.beat()
            if not engine.is_busy:
                self._engines.pop(engine, None)

    def _collect(self, engine: Engine[Any]) -> None:
        # All are taken off the books first, because a failed task cancels what remains of its flight.
        errors: dict[Flight, RowError | None] = {}
        for task, outcome in engine.step():
            flight = self._forget(task)
            if isinstance(outcome, RowError):
                errors[flight] = outcome
            else:
                flight.outcomes[task] = summed(flight.plan, outcome)
                errors.setdefault(flight)
        for flight, error in errors.items():
            if error:
                self._fail(flight, error)
            elif flight.unsent:
                self._send(flight, engine)
            else:
                self._land_if_complete(flight)

    def _forget(self, task: Task) -> Flight:
        flight = self._by_task.pop(task)
        del flight.pending[task]
        self._urgent.pop(task, None)
        return flight

    def _land_if_complete(self, flight: Flight) -> None:
        if flight.pending:
            return
        try:
            result = assemble(flight.plan, flight.outcomes, flight.engines.tokenizer)
        except RowError as error:
            self._fail(flight, error)
        else:
            flight.land(result, list(flight.outcomes.values()))

    def _fail(self, flight: Flight, error: RowError) -> None:
        self.cancel(flight)
        flight.land(error, ())
