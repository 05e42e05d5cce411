"""Contenders' processes, which take turns at the processor in short slices.

On a shared machine the speed of a core changes from second to second. In slices, all meet the same changes. Each is
frozen outside its own, and only its own count as its time.
"""

import json
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.contenders import TOPICS, Row, Setup
from benchmarks.roster import Entrant
from ovbatch_worker.runner.auto.jobs import MIN_JOB_ROWS

ROOT = Path(__file__).parents[1]
OUTPUT = ROOT / "build/bench"
_WARM_UP = {
    "score": {"context": "~ Warming", "choices": [" up"]},
    "generate": {"prompt": "~ Warming", "max_tokens": 1},
    "label": {"text": "~ Warming", "context": "~ Warming", "choices": [f" {topic}" for topic in TOPICS]},
    "extract": {"prompt": "~ The Mint in Paris made money. As JSON:"},
    "embed": {"text": "Warming up"},
    "rerank": {"query": "Warm up", "documents": ["Ready"]},
    "classify": {"text": "Warm up"},
}
_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
_SLICE_SECONDS = 0.5  # of the fastest contender


class ContenderError(SystemExit):
    """Uncaught, it ends the benchmark with its message."""


@dataclass(frozen=True)
class Request:
    rows: list[Row]
    size: int | None
    expected_seconds: float = 1  # slices are in proportion to it, so that all end together


@dataclass(frozen=True)
class Turn:
    seconds: float
    results: list[Any]
    version: str
    peak_bytes: int  # resident, summed over its processes


class Hosted:
    def __init__(self, entrant: Entrant, setup: Setup) -> None:
        self._entrant, self._setup = entrant, setup
        self._log = OUTPUT / f"{entrant.name}, {setup.kind}, {setup.precision}.log"
        OUTPUT.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> "Hosted":
        """Starts it, and has it answer one short row that shares nothing with a workload."""
        if not (python := ROOT / self._entrant.environment / "bin/python").exists():
            raise ContenderError(f"{self._entrant.name} is not installed; `make bench` installs it")
        self._home = tempfile.TemporaryDirectory()
        command = [python, "-m", "benchmarks.contenders", self._entrant.module, json.dumps(asdict(self._setup))]
        environment = os.environ | _NO_TELEMETRY | {"OVBATCH_HOME": self._home.name}
        started = time.perf_counter()
        with self._log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = psutil.Popen(command, cwd=ROOT, env=environment, text=True, **pipes)
        self._family = [self._process]
        copies = MIN_JOB_ROWS if self._setup.precision == "auto" else 1  # a smaller job would not load the draft
        try:
            self.run([_WARM_UP[self._setup.kind]] * copies, self._entrant.sizes[0])
        except BaseException:
            self.__exit__()
            raise
        self.start_up_seconds = time.perf_counter() - started
        return self

    def __exit__(self, *_: object) -> None:
        self._signal("resume")
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=15)
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._home.cleanup()

    def run(self, rows: list[Row], size: int | None) -> Turn:
        return in_slices({self: Request(rows, size)})[self]

    def begin(self, request: Request) -> None:
        self._signal("resume")
        print(json.dumps({"rows": request.rows, "size": request.size}), file=self._process.stdin, flush=True)
        self._signal("suspend")
        self._seconds, self._peak_bytes = 0.0, 0

    def work_for(self, seconds: float) -> Turn | None:
        started = time.perf_counter()
        self._signal("resume")
        is_done = bool(select.select([self._process.stdout], [], [], seconds)[0])
        self._seconds += time.perf_counter() - started
        # An empty line marks the end of the work, since the answers can take long to spell out.
        reply = is_done and self._process.stdout.readline() and self._process.stdout.readline()
        self._signal("suspend")
        self._find_family()
        if is_done and not reply:
            raise ContenderError(f"{self._entrant.name} has failed; see {self._log}")
        return Turn(self._seconds, peak_bytes=self._peak_bytes, **json.loads(reply)) if is_done else None

    def _find_family(self) -> None:
        """Also freezes those that are new, and weighs them all."""
        resident = 0
        with suppress(psutil.NoSuchProcess):
            self._family = [self._process, *self._process.children(recursive=True)]
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                resident += process.memory_info().rss
        self._peak_bytes = max(self._peak_bytes, resident)

    def _signal(self, action: str) -> None:
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                getattr(process, action)()


def in_slices(requests: Mapping[Hosted, Request]) -> dict[Hosted, Turn]:
    for hosted, request in requests.items():
        hosted.begin(request)
    turns: dict[Hosted, Turn] = {}
    while waiting := {hosted: request for hosted, request in requests.items() if hosted not in turns}:
        shortest = min(request.expected_seconds for request in waiting.values())
        for hosted, request in waiting.items():
            if turn := hosted.work_for(_SLICE_SECONDS * request.expected_seconds / shortest):
                turns[hosted] = turn
    return turns
