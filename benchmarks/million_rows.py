"""Time and peak memory of intake, of the first result and of the export of embeddings, beside release 1.

python -m benchmarks.million_rows [--rows 1000000] [--large 10000000] [--steps intake first export]
"""

import argparse
import multiprocessing
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

RELEASE_1 = "6408c22"
WIDTH = 384
INPUTS = ("text.jsonl", "text.csv", "text.parquet", "prompt.jsonl", "prompt.csv", "prompt.parquet", "openai.jsonl")

_ROOT = Path(__file__).parent.parent
_WORDS = "the a of river stone quiet market seven letter green engine carried north winter paper slowly".split()  # noqa: SIM905
_LINES = {
    "text": '{"id": "%s", "text": "%s", "year": %d}\n',
    "prompt": '{"id": "%s", "prompt": "%s", "year": %d}\n',
    "openai": '{"custom_id": "%s", "method": "POST", "url": "/v1/embeddings", "body": {"input": "%s"}, "year": %d}\n',
}
_BATCH_ROWS = 100_000


def write_input(path: Path, count: int) -> None:
    """Distinct rows of an id, a dozen words and a number. The file's name is one of INPUTS."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    schema = pa.schema({"id": pa.string(), path.stem: pa.string(), "year": pa.int64()})
    batches = _batches(count, schema)
    if path.suffix == ".jsonl":
        with path.open("w") as file:
            for batch in batches:
                file.writelines(_LINES[path.stem] % row for row in zip(*batch.to_pydict().values(), strict=True))
        return
    with (pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter)(path, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _batches(count: int, schema) -> Iterator:
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    chooser, vocabulary = np.random.default_rng(0), pa.array(_WORDS)
    for start in range(0, count, _BATCH_ROWS):
        numbers = np.arange(start, min(start + _BATCH_ROWS, count))
        digits = pa.array(numbers).cast(pa.string())
        words = (vocabulary.take(chooser.integers(len(_WORDS), size=len(numbers))) for _ in range(12))
        join = pc.binary_join_element_wise
        yield pa.record_batch([join("doc", digits, "-"), join(*words, digits, " "), 1900 + numbers % 120], schema)


def make_up_embeddings(home: Path, job_id: str) -> None:
    """Release 1 has this function too, so each version's results are stored by its own code."""
    import numpy as np

    from ovbatch_core.backend import Backend
    from ovbatch_core.domain.results import Result
    from ovbatch_core.settings import Settings
    from tests.support.made_up_results import finish

    numbers = np.random.default_rng(0)
    with Backend(Settings(home=home)) as backend:
        vector = partial(numbers.random, WIDTH, np.float32)
        finish(
            backend, backend.jobs.get(job_id), lambda row: Result(row=row.number, vectors=(vector().tobytes(),)), WIDTH
        )


def apart(function, *arguments) -> None:
    """In another process, since a child's peak memory starts from its parent's."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(function, arguments)


@dataclass(frozen=True)
class Cost:
    seconds: float
    processor_seconds: float | None = None
    megabytes: float | None = None

    def __str__(self) -> str:
        usage = f" ({self.processor_seconds:.1f} s of CPU), {self.megabytes:.0f} MB" if self.megabytes else ""
        return f"{self.seconds:.1f} s{usage}"


@dataclass(frozen=True)
class Version:
    source: Path
    home: Path

    def start(self, *arguments: object) -> subprocess.Popen:
        packages = (str(self.source / name) for name in ("cli", "api", "core", "worker", "migrations"))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("OVBATCH_")}
        environment |= {"OVBATCH_HOME": str(self.home), "PYTHONPATH": os.pathsep.join(packages)}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=self.source, env=environment, **output)

    def command(self, *arguments: object) -> tuple[str, Cost]:
        """What it printed, and its cost with Python's start."""
        began = time.perf_counter()
        with self.start("-m", "ovbatch", *arguments) as process:
            printed = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(printed)
        megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        return printed, Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, megabytes)

    def start_afresh(self) -> None:
        shutil.rmtree(self.home, ignore_errors=True)
        self.command("list")

    def make_up_results(self, job_id: str) -> None:
        script = "import sys, benchmarks.million_rows as b; b.make_up_embeddings(b.Path(sys.argv[1]), sys.argv[2])"
        for process in [self.start("-c", script, self.home, job_id) for _ in range(min(os.cpu_count(), 4))]:
            printed, _ = process.communicate()
            if process.returncode:
                sys.exit(printed)

    def export(self, job_id: str, path: Path) -> Cost:
        _, cost = self.command("results", job_id, "-o", path)
        path.unlink()
        return cost

    def first_result(self, path: Path, model: str) -> Cost:
        """From the start of `run` until its first shard is recorded."""
        self.start_afresh()
        output = ("--model", model, "-o", path.with_name("vectors.parquet"))
        self.command("run", path, "--limit", 1, *output)  # so that the model is converted and compiled
        recorded = "SELECT count(*) FROM ovbatch_shards WHERE state = 'done'"
        with closing(sqlite3.connect(self.home / "ovbatch.db")) as database:
            before, began = database.execute(recorded).fetchall(), time.perf_counter()
            process = self.start("-m", "ovbatch", "run", path, *output)
            while database.execute(recorded).fetchall() == before:
                if process.poll() is not None:
                    sys.exit(process.stdout.read())
                time.sleep(0.1)
        cost = Cost(time.perf_counter() - began)
        process.send_signal(signal.SIGINT)
        process.communicate()
        return cost


def report(count: int, step: str, costs: dict[str, Cost]) -> None:
    ratio = f"  {costs['release 1'].seconds / costs['now'].seconds:.1f} times as fast" if len(costs) > 1 else ""
    measured = "  ".join(f"{name}: {cost!s:32}" for name, cost in costs.items())
    print(f"{count:>10,} rows  {step:24} {measured}{ratio}", flush=True)


def measure(versions: dict[str, Version], count: int, inputs: list[str], folder: Path, options) -> None:
    """The export and the first result are those of the first input."""
    for name in inputs if "intake" in options.steps else inputs[:1]:
        apart(write_input, path := folder / name, count)
        jobs, costs = {}, {}
        for label, version in versions.items() if {"intake", "export"} & set(options.steps) else ():
            version.start_afresh()
            printed, costs[label] = version.command("submit", path, "--model", "none")
            jobs[label] = printed.split()[0]
        if "intake" in options.steps:
            report(count, f"intake of {name}", costs)
        if "export" in options.steps and name == inputs[0]:
            for label, version in versions.items():
                version.make_up_results(jobs[label])
            for form in options.outputs:
                costs = {label: each.export(jobs[label], folder / f"out.{form}") for label, each in versions.items()}
                report(count, f"export to {form}", costs)
            report(count, "status", {label: each.command("status", jobs[label])[1] for label, each in versions.items()})
        if "first" in options.steps and name == inputs[0]:
            costs = {label: version.first_result(path, options.model) for label, version in versions.items()}
            report(count, "first result", costs)
        path.unlink()


def check_out(commit: str, folder: Path) -> Path:
    subprocess.run(["git", "clone", "--quiet", "--shared", "--no-checkout", _ROOT, folder], check=True)
    subprocess.run(["git", "-C", folder, "checkout", "--quiet", commit], check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000_000], help="measured beside release 1")
    parser.add_argument("--large", type=int, nargs="*", default=[10_000_000], help="measured alone, on the first input")
    parser.add_argument("--steps", nargs="+", choices=(steps := ["intake", "first", "export"]), default=steps)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=INPUTS[:4])
    parser.add_argument("--outputs", nargs="+", choices=["parquet", "jsonl", "csv"], default=["parquet"])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="for the first result")
    parser.add_argument("--release-1", type=Path, help=f"its source; by default git checks out {RELEASE_1}")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ovbatch-") as name:
        folder = Path(name)
        now = {"now": Version(_ROOT, folder / "home")}
        if options.rows:
            source = options.release_1.resolve() if options.release_1 else check_out(RELEASE_1, folder / "release-1")
            for count in options.rows:
                measure(now | {"release 1": Version(source, folder / "home-1")}, count, options.inputs, folder, options)
        for count in options.large:
            measure(now, count, options.inputs[:1], folder, options)


if __name__ == "__main__":
    main()
