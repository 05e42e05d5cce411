"""Mixes faults at random into a running cluster, and checks that every job still comes out whole.

    python -m benchmarks.soak [--faults 100] [--seed 1]

It starts its own Postgres and Redis on loopback, as the tests do, and two Celery workers on a tiny model.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from ovbatch_core.errors import OvbatchError
from ovbatch_core.jobs.cleanup import collect_garbage
from tests.cluster.cluster import Cluster, score_rows
from tests.cluster.faulty import CRASH, PACE
from tests.support.command_line import CommandLine, wait_until
from tests.support.servers import Postgres, Redis
from tests.support.tiny_models import tiny_llama
from tests.worker.engine_fixture import EngineFixture

LEASE_SECONDS = 3


class Saboteur:
    """Each method that FAULTS names is one fault."""

    def __init__(self, cluster: Cluster, postgres: Postgres, redis: Redis, chance: random.Random) -> None:
        self._cluster, self._postgres, self._redis, self._chance = cluster, postgres, redis, chance
        self._workers = [cluster.start_worker() for _ in range(2)]

    def kill_engine(self) -> None:
        index = self._chance.randrange(len(self._workers))
        wait_until(lambda: self.restart_the_stopped() or psutil.Process(self._workers[index].pid).children())
        with suppress(psutil.NoSuchProcess):
            self._cluster.engine_of(self._workers[index]).kill()

    def kill_worker(self) -> None:
        self._replace_worker(signal.SIGKILL)

    def terminate_worker(self) -> None:
        self._replace_worker(signal.SIGTERM)

    def freeze_worker(self) -> None:
        worker = self._chance.choice(self._workers)
        os.killpg(worker.pid, signal.SIGSTOP)
        time.sleep(LEASE_SECONDS + 1)
        os.killpg(worker.pid, signal.SIGCONT)

    def flush_redis(self) -> None:
        self._redis.flush()

    def restart_redis(self) -> None:
        self._redis.stop()
        self._redis.start()

    def repeat_messages(self) -> None:
        with suppress(OvbatchError):
            self._cluster.backend.broker.wake("tiny", "exact", 10)

    def restart_postgres(self) -> None:
        self._postgres.stop()
        self._postgres.start()

    def block_storage(self) -> None:
        """A file stands where the jobs' folder should be, so nothing can be read or written."""
        jobs = Path(self._cluster.backend.storage.location, "jobs")
        link = jobs.with_name("next")
        for target, seconds in ((os.devnull, 1.5), ("real", 0)):
            link.symlink_to(target)
            link.replace(jobs)
            time.sleep(seconds)

    def crash_before_commit(self) -> None:
        (self._cluster.cli.folder / "die-before-commit").touch()

    def delete_a_running_job(self) -> None:
        job = self._cluster.submit(score_rows(400), priority=1)
        time.sleep(self._chance.random())
        self._cluster.service.delete(job)

    def collect_garbage(self) -> None:
        collect_garbage(self._cluster.backend)

    def restart_the_stopped(self) -> None:
        """As a container's restart policy does. A worker gives up only where it cannot begin its work."""
        for index, worker in enumerate(self._workers):
            if worker.poll() is not None:
                reason = worker.log.read_text().strip().rpartition("\n")[2]
                print(f"a worker stopped, and is started again: {reason}", flush=True)
                self._workers[index] = self._cluster.start_worker()

    def _replace_worker(self, number: signal.Signals) -> None:
        worker = self._workers.pop(self._chance.randrange(len(self._workers)))
        worker.send_signal(number)
        worker.wait(60)
        self._workers.append(self._cluster.start_worker())


FAULTS = [name for name in vars(Saboteur) if not name.startswith("_") and name != "restart_the_stopped"]


def soak(cluster: Cluster, saboteur: Saboteur, chance: random.Random, count: int) -> None:
    poisoned = score_rows(4, seed=-1)
    poisoned[1]["continuation"] += CRASH
    jobs, struck = {}, Counter[str]()
    for number in range(count):
        if number == count // 2:
            jobs[cluster.submit(poisoned)] = [1]
        if sum(not cluster.job(job).status.is_final for job in jobs) < 2:
            jobs[cluster.submit(score_rows(1000, seed=number))] = []
        time.sleep(chance.uniform(0.5, 2.5))
        saboteur.restart_the_stopped()
        fault = chance.choice(FAULTS)
        getattr(saboteur, fault)()
        struck[fault] += 1
    saboteur.restart_the_stopped()
    for job, lost in jobs.items():
        cluster.check_whole(job, lost=lost, seconds=600)
    print(", ".join(f"{times} {fault}" for fault, times in struck.most_common()))
    rows = sum(cluster.job(job).total for job in jobs)
    print(
        f"{count} faults, {len(jobs)} jobs, {rows:,} rows: all whole, and only the row that crashes the engine failed"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    with (
        tempfile.TemporaryDirectory() as name,
        Postgres() as postgres,
        Redis() as redis,
        CommandLine(Path(name)) as cli,
    ):
        os.environ["OVBATCH_MODEL_CACHE"] = f"{name}/models"
        (cli.folder / "storage" / "real").mkdir(parents=True)
        (cli.folder / "storage" / "jobs").symlink_to("real")
        cli.environment |= {
            "OVBATCH_DATABASE_URL": postgres.new_database(),
            "OVBATCH_BROKER_URL": redis.url,
            "OVBATCH_STORAGE_URL": f"{name}/storage",
            "OVBATCH_LEASE_SECONDS": str(LEASE_SECONDS),
            PACE: "0.01",
        }
        model = str(tiny_llama(cli.folder / "tiny"))
        cluster = Cluster(cli, model, EngineFixture(model, cli.folder))
        with cluster.backend:
            soak(cluster, Saboteur(cluster, postgres, redis, chance), chance, options.faults)


if __name__ == "__main__":
    main()
