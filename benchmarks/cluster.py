"""What the cluster costs and gains, on its own Postgres and Redis on loopback.

python -m benchmarks.cluster --data DIR [scaling] [commits] [reactions]
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.jobs import job_seconds
from benchmarks.timing import first_rows, side_by_side
from ovbatch_core.backend import Backend
from ovbatch_core.db.jobs import InputSummary, NewShard
from ovbatch_core.db.shards import Commit
from ovbatch_core.domain.jobs import JobCounts, ModelVersion, NewJob
from ovbatch_core.domain.workers import Registration
from ovbatch_core.settings import Settings
from ovbatch_worker.process.supervisor import send_heartbeat
from tests.support.command_line import CommandLine, wait_until
from tests.support.real_models import MINILM, SMOLLM
from tests.support.servers import Postgres, Redis

CLAIMERS, PROCESSES, SECONDS = 100, 2, 15
WARM_UP_SECONDS = 20  # for a hundred to connect and compile their statements
MODEL_VERSION = ModelVersion("none", "exact", "none", None)


def scaling(options: argparse.Namespace, postgres: Postgres, redis: Redis) -> None:
    rows = first_rows(options.data / "embed-wikitext.jsonl", options.rows)
    flags = [["--cpus", str(cpu)] for cpu in sorted(os.sched_getaffinity(0))[:2]]

    def seconds(count: int) -> float:
        servers = {"database_url": postgres.new_database(), "broker_url": redis.url}
        return job_seconds(MINILM, rows, [{"text": "Hi"}], workers=flags[:count], **servers)

    def unshared_seconds() -> float:
        """Two workers that have nothing in common, each with half of the rows: the best that these cores allow."""
        half = partial(job_seconds, MINILM, warm_up=[{"text": "Hi"}], when_warm=threading.Barrier(2).wait)
        with ThreadPoolExecutor() as pool:
            halves = pool.map(lambda number: half(rows[number::2], workers=[flags[number]]), (0, 1))
            return statistics.harmonic_mean(list(halves))

    contenders = {"one": partial(seconds, 1), "two": partial(seconds, 2), "unshared": unshared_seconds}
    one, two, unshared = side_by_side(contenders, options.repeats).values()
    print(f"one one-core worker {one}, two {two}: {one.median / two.median:.2f} times the speed")
    print(f"two that share nothing {unshared}: {one.median / unshared.median:.2f} times the speed")


def claim_and_commit(settings: Settings, until: float, with_upkeep: bool, owner: str) -> int:
    """Each commit also sends a message, as if every shard were a job of its own."""
    commits = 0
    registrations = [
        Registration(id=owner, model=MODEL_VERSION.model, precision="exact", fingerprint="none", device="CPU")
    ]
    with Backend(settings) as backend:
        while time.time() < until and (lease := backend.shards.claim(owner, [MODEL_VERSION])):
            if with_upkeep:  # all else that a worker asks of the database during a shard of 15 s
                for _ in range(15):
                    backend.shards.held_by(owner)
                    backend.direct_requests.available_to(owner, [MODEL_VERSION])
                for _ in range(2):
                    send_heartbeat(backend, owner, registrations)
            backend.broker.wake(owner, "exact")
            assert backend.shards.commit(lease, Commit(result_name="none", counts=JobCounts(succeeded=1), failures={}))
            commits += until - SECONDS < time.time() < until
    return commits


def claimers(settings: Settings, until: float, with_upkeep: bool, process: int) -> int:
    owners = [f"{process}-{thread}" for thread in range(CLAIMERS // PROCESSES)]
    with ThreadPoolExecutor(len(owners)) as pool:
        return sum(pool.map(partial(claim_and_commit, settings, until, with_upkeep), owners))


def commits(_options: argparse.Namespace, postgres: Postgres, redis: Redis) -> None:
    for with_upkeep in (False, True):
        with tempfile.TemporaryDirectory() as home:
            settings = Settings(home=Path(home), database_url=postgres.new_database(), broker_url=redis.url)
            with Backend(settings) as backend:
                job = backend.jobs.create(NewJob(input_name="none"))
                shards = [NewShard(number // 100, number % 100, 1) for number in range(20_000)]
                backend.jobs.publish(job.id, InputSummary("none", "plain", (), len(shards), 200, JobCounts()), shards)
            until = time.time() + WARM_UP_SECONDS + SECONDS
            with ProcessPoolExecutor(PROCESSES) as pool:
                done = sum(pool.map(partial(claimers, settings, until, with_upkeep), range(PROCESSES)))
            label = "with each worker's upkeep" if with_upkeep else "claims and commits alone"
            print(f"{CLAIMERS} claimers on one job, {label}: {done / SECONDS:.0f} commits/s")


def reactions(options: argparse.Namespace, postgres: Postgres, redis: Redis) -> None:
    with tempfile.TemporaryDirectory() as folder, CommandLine(Path(folder)) as cli:
        cli.environment |= {"OVBATCH_DATABASE_URL": postgres.new_database(), "OVBATCH_BROKER_URL": redis.url}
        worker = cli.start("worker", "--model", SMOLLM)

        def submit(path: Path) -> str:
            return cli("submit", path, "--model", SMOLLM).stdout.strip()

        with cli.backend() as backend:
            huge = submit(options.data / "score-hellaswag.jsonl")
            wait_until(lambda: backend.jobs.get(huge).started_at)
            small = submit(cli.write([{"context": "The sky is", "continuation": " blue"}]))
            job = wait_until(lambda: (job := backend.jobs.get(small)).status.is_final and job)
            print(f"a small job behind a huge one starts after {job.started_at - job.published_at:.1f} s")
            started = time.perf_counter()
            backend.jobs.cancel(huge)
            wait_until(lambda: backend.jobs.get(huge).status.is_final)
            print(f"cancel stops the work after {time.perf_counter() - started:.1f} s")
            backend.jobs.retry(huge)
            wait_until(lambda: backend.workers.statuses()[0].shards_held)
            time.sleep(3)
            started = time.perf_counter()
            worker.terminate()
            worker.wait()
            print(f"SIGTERM ends the worker after {time.perf_counter() - started:.1f} s")


def main() -> None:
    parts = {part.__name__: part for part in (scaling, commits, reactions)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--data", type=Path, required=True, help="the folder of the standard workloads")
    parser.add_argument("--rows", type=int, default=900, help="to embed, for the scaling")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    options.data = options.data.absolute()
    with Postgres() as postgres, Redis() as redis:
        for name in options.parts:
            parts[name](options, postgres, redis)


if __name__ == "__main__":
    main()
