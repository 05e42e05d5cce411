"""Time and peak memory of ingest, export and status, from a small job to a large one. It needs no model.

python -m benchmarks.million_rows [--rows 100000 1000000] [--inputs jsonl csv parquet prompts openai]
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.timing import side_by_side

WIDTH = 384
_WORDS = "the a of river stone quiet market seven letter green engine carried north winter paper slowly".split()  # noqa: SIM905
_NAMES = {"prompts": "prompts.jsonl", "openai": "openai.jsonl"}


def write_input(path: Path, form: str, count: int) -> None:
    """Distinct rows of an id, a dozen words and one more column."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    chooser = random.Random(0)
    texts = (f"{' '.join(chooser.choices(_WORDS, k=12))} {number}" for number in range(count))
    rows = ({"id": f"doc-{number}", "text": text, "year": 1900 + number % 120} for number, text in enumerate(texts))
    if form in ("csv", "parquet"):
        write = pyarrow.csv.write_csv if form == "csv" else pyarrow.parquet.write_table
        write(pa.Table.from_pylist(list(rows)), path)
        return
    with path.open("w") as file:
        for row in rows:
            if form == "prompts":
                row["prompt"] = row.pop("text")
            elif form == "openai":
                row = {
                    "custom_id": row["id"],
                    "method": "POST",
                    "url": "/v1/embeddings",
                    "body": {"input": row["text"]},
                }
            file.write(json.dumps(row) + "\n")


def make_up_embeddings(home: Path, job_id: str) -> None:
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


def command(home: Path, *arguments: object) -> tuple[str, float, float]:
    """What the installed command printed, its seconds, and its peak resident megabytes."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OVBATCH_")}
    line, began = [sys.executable, "-m", "ovbatch", *map(str, arguments)], time.perf_counter()
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment | {"OVBATCH_HOME": str(home)}
    ) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(printed)
    return printed, time.perf_counter() - began, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--inputs", nargs="+", default=["jsonl", "csv", "parquet", "prompts", "openai"])
    parser.add_argument("--outputs", nargs="*", default=["parquet", "jsonl"], help="of the first input's job")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="ovbatch-") as folder:
        home, jobs = Path(folder, "home"), {}
        command(home, "list")
        for count in options.rows:
            for form in options.inputs:
                path = Path(folder, _NAMES.get(form, f"rows.{form}"))
                apart(write_input, path, form, count)
                printed, seconds, megabytes = command(home, "submit", path, "--model", "none")
                jobs.setdefault(count, printed.split()[0])
                print(f"{count:>9,} rows  ingest of {form:8} {seconds:6.1f} s {megabytes:5.0f} MB", flush=True)
            if options.outputs:
                apart(make_up_embeddings, home, jobs[count])
            for form in options.outputs:
                _, seconds, megabytes = command(home, "results", jobs[count], "-o", path := Path(folder, f"out.{form}"))
                print(f"{count:>9,} rows  export to {form:8} {seconds:6.1f} s {megabytes:5.0f} MB", flush=True)
                path.unlink()
        statuses = {f"{count:>9,}": lambda job=job: command(home, "status", job)[1] for count, job in jobs.items()}
        for rows, timing in side_by_side(statuses, 5).items():
            print(f"{rows} rows  status {timing}")


if __name__ == "__main__":
    main()
