"""Times whole jobs, from ingest to the written file, on workers that have already loaded their model."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from ovbatch.connections import connect
from ovbatch.connections.submission import Submission
from ovbatch_core.settings import Settings
from ovbatch_core.writers.destination import Output

Rows = Sequence[Mapping[str, Any]]

RESULTS_FILE = "results.jsonl"


def job_seconds(
    model: str,
    rows: Rows,
    warm_up: Rows,
    *,
    workers: Sequence[Sequence[str]] = ((),),
    when_warm: Callable[[], object] = lambda: None,
    **settings: str,
) -> float:
    """`workers` holds each worker's flags. They are new, so no prefix is cached but those of `warm_up`."""
    with tempfile.TemporaryDirectory() as name:
        folder, settings = Path(name), {"home": name, **settings}
        with warm_workers(model, workers, settings, lambda: run_job(folder, model, warm_up, settings)):
            when_warm()
            return run_job(folder, model, rows, settings)


def run_job(folder: Path, model: str, rows: Rows, settings: Mapping[str, Any]) -> float:
    """Returns the seconds that it took. The results are in the folder's RESULTS_FILE."""
    source, target = folder / "rows.jsonl", folder / RESULTS_FILE
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    with connect(Settings(**settings)) as jobs:
        started = time.perf_counter()
        batch = jobs.wait(jobs.submit(Submission(source, model=model)).id, lambda _: None)
        jobs.write_results(batch.id, Output(target))
        seconds = time.perf_counter() - started
    assert batch.request_counts.completed == len(rows), batch
    return seconds


@contextmanager
def warm_workers(
    model: str, flags: Sequence[Sequence[str]], settings: Mapping[str, str], warm_up: Callable[[], object]
) -> Iterator[list[psutil.Popen]]:
    """Each is warmed while those before it are paused, so that every one has loaded its engine."""
    environment = os.environ | {f"OVBATCH_{name.upper()}": value for name, value in settings.items()}
    started: list[psutil.Popen] = []
    paused: list[psutil.Process] = []
    try:
        for own in flags:
            paused = [child for worker in started for child in worker.children()]
            for process in paused:
                process.suspend()
            command = [sys.executable, "-m", "ovbatch", "worker", "--model", model, *own]
            started.append(psutil.Popen(command, env=environment, stderr=subprocess.DEVNULL))
            warm_up()
            while paused:
                paused.pop().resume()
        yield started
    finally:
        for process in paused:
            process.resume()
        for worker in started:
            worker.terminate()
        for worker in started:
            worker.wait()
