"""A contender's process, seen from outside. It is frozen between its turns, since some spin while they wait."""

import json
import os
import select
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.contenders import Row, Setup
from benchmarks.roster import Entrant

ROOT = Path(__file__).parents[1]
_WARM_UP = {
    "score": {"context": "~ Warming", "choices": [" up"]},
    "generate": {"prompt": "~ Warming", "max_tokens": 1},
    "embed": {"text": "Warming up"},
}
_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
_WEIGHING_SECONDS = 0.5


@dataclass(frozen=True)
class Turn:
    seconds: float
    results: list[Any]
    version: str
    peak_bytes: int  # resident, summed over its processes


class Hosted:
    def __init__(self, entrant: Entrant, setup: Setup, log: Path) -> None:
        self._entrant, self._setup, self._log = entrant, setup, log

    def __enter__(self) -> "Hosted":
        """Starts it, and has it answer one short row that shares nothing with a workload."""
        self._home = tempfile.TemporaryDirectory()
        python = ROOT / self._entrant.environment / "bin/python"
        command = [python, "-m", "benchmarks.contenders", self._entrant.module, json.dumps(asdict(self._setup))]
        environment = os.environ | _NO_TELEMETRY | {"OVBATCH_HOME": self._home.name}
        started = time.perf_counter()
        with self._log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = psutil.Popen(command, cwd=ROOT, env=environment, text=True, **pipes)
        self.run([_WARM_UP[self._setup.kind]], self._entrant.sizes[0])
        self.start_up_seconds = time.perf_counter() - started
        return self

    def __exit__(self, *_: object) -> None:
        family = self._tell("resume")
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=15)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._home.cleanup()

    def run(self, rows: list[Row], size: int | None) -> Turn:
        self._tell("resume")
        print(json.dumps({"rows": rows, "size": size}), file=self._process.stdin, flush=True)
        peak = self._resident_bytes()
        while not select.select([self._process.stdout], [], [], _WEIGHING_SECONDS)[0]:
            peak = max(peak, self._resident_bytes())
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self._entrant.name} has failed; see {self._log}")
        self._tell("suspend")
        return Turn(**json.loads(line), peak_bytes=max(peak, self._resident_bytes()))

    def _resident_bytes(self) -> int:
        total = 0
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    def _tell(self, action: str) -> list[psutil.Process]:
        for process in (family := self._family()):
            with suppress(psutil.NoSuchProcess):
                getattr(process, action)()
        return family

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []
