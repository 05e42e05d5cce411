"""Runs each kind of row on a device and on the CPU."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ovbatch.diagnostics.selftest.rows import requests_by_kind
from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.errors import RowError
from ovbatch_worker.engines.accuracy import allowed_drift, cpu_engines, largest_drift, run_tasks
from ovbatch_worker.engines.base import Outcome, Task
from ovbatch_worker.engines.loader import ModelEngines, engine_kind
from ovbatch_worker.inference.planner import Planner

# A GPU compiles kernels for the shapes that it meets, so each kind runs twice, on texts of the same lengths.
_OPENINGS = ("One.", "Two.")


@dataclass(frozen=True)
class Check:
    kind: str
    verdict: Literal["ok", "FAIL", "skip"]
    drift: float | None = None
    seconds: tuple[float, ...] = ()  # the CPU's second run, then the device's first, with any loading, and its second
    problem: str = ""


def check_model(engines: ModelEngines) -> Iterator[Check]:
    model, cpu = engines.model, cpu_engines(engines)
    planner = Planner(model, engines.tokenizer, JobOptions(truncate="right"))
    runs = [requests_by_kind(model, opening) for opening in _OPENINGS]
    for kind in runs[0]:
        try:
            tasks = [[task for request in run[kind] for task in planner.plan(request, kind).tasks] for run in runs]
            _check_supported(cpu, tasks[0][0])
        except RowError as error:
            yield Check(kind, "skip", problem=error.message)
            continue
        try:
            check = _compare(kind, engines, cpu, tasks)
        except Exception as error:
            check = Check(kind, "FAIL", problem=str(error.__cause__ or error) or type(error).__name__)
            # An engine that raised still holds its tasks.
            engines, cpu = ModelEngines(model, engines.device), cpu_engines(engines)
        yield check


def _check_supported(cpu: ModelEngines, task: Task) -> None:
    """A hybrid's engine refuses all but plain generation."""
    engine = cpu.get(engine_kind(task))
    engine.add(task)
    engine.cancel(task)


def _compare(kind: str, engines: ModelEngines, cpu: ModelEngines, runs: list[list[Task]]) -> Check:
    drifts, seconds = [], []
    for tasks in runs:
        (expected, cpu_seconds), (outcomes, device_seconds) = _timed(cpu, tasks), _timed(engines, tasks)
        drifts.append(largest_drift(cpu, tasks, expected, outcomes))
        seconds.append(device_seconds)
    too_large = [drift for drift in drifts if not drift <= allowed_drift(engines.model)]  # NaN too
    return Check(kind, "FAIL" if too_large else "ok", max(too_large or drifts), (cpu_seconds, *seconds))


def _timed(engines: ModelEngines, tasks: Sequence[Task]) -> tuple[list[Outcome], float]:
    started = time.perf_counter()
    return run_tasks(engines, tasks), time.perf_counter() - started
