"""Rows in flight: each goes into the engines as tasks, and comes back as one result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ovbatch_core.errors import RowError
from ovbatch_core.jobs import Tally
from ovbatch_core.results import Result
from ovbatch_worker.answers import assemble, tally_of
from ovbatch_worker.engines.model_engines import ModelEngines, engine_kind
from ovbatch_worker.engines.tasks import Engine, Outcome, Task
from ovbatch_worker.plans import Plan
from ovbatch_worker.pulse import Phase, Pulse


@dataclass(eq=False)
class Flight:
    row: int
    line: int
    plan: Plan
    engines: ModelEngines
    land: Callable[[Result, Tally], None]
    pending: dict[Task, Engine[Any]] = field(default_factory=dict)
    outcomes: dict[Task, Outcome] = field(default_factory=dict)


class Flights:
    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse
        self._by_task: dict[Task, Flight] = {}
        self._engines: dict[Engine[Any], None] = {}  # those with tasks, as an ordered set

    @property
    def is_busy(self) -> bool:
        return bool(self._by_task)

    @property
    def is_hungry(self) -> bool:
        return all(engine.is_hungry for engine in self._engines)

    def launch(self, flight: Flight) -> None:
        try:
            for task in flight.plan.tasks:
                with self._pulse.during(Phase.LOADING):
                    engine = flight.engines.get(engine_kind(task))
                engine.add(task)
                flight.pending[task] = engine
                self._by_task[task] = flight
                self._engines[engine] = None
        except RowError as error:
            self._fail(flight, error)
        else:
            self._land_if_complete(flight)

    def cancel(self, flight: Flight) -> None:
        while flight.pending:
            task, engine = flight.pending.popitem()
            del self._by_task[task]
            engine.cancel(task)

    def step(self) -> None:
        """One step of each engine that has work."""
        for engine in list(self._engines):
            finished = engine.step() if engine.is_busy else []
            # First all are taken off the books, because a failed task cancels those of its row that remain.
            landed = [(self._by_task.pop(task), task, outcome) for task, outcome in finished]
            failures: dict[Flight, RowError] = {}
            for flight, task, outcome in landed:
                del flight.pending[task]
                if isinstance(outcome, RowError):
                    failures[flight] = outcome
                else:
                    flight.outcomes[task] = outcome
            for flight in dict.fromkeys(flight for flight, _, _ in landed):
                if flight in failures:
                    self._fail(flight, failures[flight])
                else:
                    self._land_if_complete(flight)
            if not engine.is_busy:
                del self._engines[engine]
            self._pulse.beat()

    def _land_if_complete(self, flight: Flight) -> None:
        if not flight.pending:
            result = assemble(flight.row, flight.plan, flight.outcomes, flight.engines.tokenizer)
            flight.land(result, tally_of(result, list(flight.outcomes.values())))

    def _fail(self, flight: Flight, error: RowError) -> None:
        self.cancel(flight)
        result = Result.failure(flight.row, flight.line, error)
        flight.land(result, tally_of(result, ()))
