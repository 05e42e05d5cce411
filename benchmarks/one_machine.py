"""`ovbatch run` as its user meets it: the quality of its embeddings, and how soon it starts, stops and resumes.

python -m benchmarks.one_machine --data DIR
"""

import argparse
import csv
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from benchmarks.timing import Timing, first_rows
from tests.support.command_line import CommandLine, parse_jsonl, wait_until
from tests.support.real_models import MINILM, SMOLLM


def seconds_of(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def similarity(cli: CommandLine, data: Path) -> None:
    with (data / "stsb-test.csv").open(encoding="utf-8", newline="") as file:
        firsts, seconds, scores = zip(*csv.reader(file), strict=True)
    results = cli.run([{"text": text} for text in firsts + seconds], MINILM)
    one, other = np.split(np.array([result["embedding"] for result in results]), 2)
    correlation = spearmanr((one * other).sum(axis=1), np.array(scores, float)).statistic
    print(f"STS benchmark, {len(scores):,} pairs: Spearman correlation {correlation:.5f}")


def starting(cli: CommandLine) -> None:
    cli("models", "add", SMOLLM)
    print(f"--help: {Timing([seconds_of(lambda: cli('--help')) for _ in range(3)])}")


def interrupting(cli: CommandLine, data: Path) -> None:
    rows = first_rows(data / "score-arc-easy.jsonl", 300)
    command = ("run", cli.write(rows), "--model", SMOLLM, "-o", "out.jsonl")
    with cli.backend() as backend:

        def held() -> set[str]:
            return {each.registration.id for each in backend.workers.statuses() if each.shards_held}

        first = cli.start(*command)
        job = wait_until(lambda: (job := backend.jobs.newest()[0]).counts.finished and not job.status.is_final and job)
        dead = held()
        first.kill()
        first.wait()
        second = cli.start(*command)
        resumed = seconds_of(lambda: wait_until(lambda: held() - dead))
        print(f"after kill -9 with {job.counts.finished} rows recorded, the same command is at work in {resumed:.1f} s")
        time.sleep(5)
        second.send_signal(signal.SIGINT)
        print(f"Ctrl-C stops it in {seconds_of(second.wait):.1f} s, with status {second.returncode}")
    cli(*command)
    results = parse_jsonl((cli.folder / "out.jsonl").read_text())
    assert [result["custom_id"] for result in results] == [row["id"] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the standard workloads")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as folder, CommandLine(Path(folder)) as cli:
        similarity(cli, data)
        starting(cli)
        interrupting(cli, data)


if __name__ == "__main__":
    main()
