"""With no broker, no command waits for a process that is gone."""

import signal
import sys

import psutil
import pytest

from ovbatch_core.domain.workers import Registration
from tests.cluster.cluster import score_rows
from tests.support.command_line import parse_jsonl, wait_until

ROWS = 1500
WAIT_IN_PYTHON = "import ovbatch, sys; sys.exit(ovbatch.Client().wait(sys.argv[1]).request_counts.completed != 1500)"


@pytest.fixture
def backend(cli):
    # So long that only the file lock can show that a worker has died.
    cli.environment["OVBATCH_LEASE_SECONDS"] = "100000"
    with cli.backend() as backend:
        yield backend


def start_worker(cli, backend, model):
    worker = cli.start("worker", "--model", model)
    wait_until(backend.workers.statuses, "the worker")
    return worker


def stop_engine_midway(backend, worker):
    """Freezes it with rows in hand, between two transactions. Returns their job."""
    (engine,) = psutil.Process(worker.pid).children()
    wait_until(lambda: any(seen.rows_held for seen in backend.workers.statuses()), "a claim")
    with backend.database.writing():
        engine.suspend()
    (job,) = backend.jobs.newest()
    assert job.counts.finished < job.total
    return job


def kill(process):
    process.kill()
    process.wait()


def test_run_starts_at_once_after_a_worker_was_killed(cli, backend, tiny_model):
    kill(start_worker(cli, backend, tiny_model))
    run = cli.start("run", cli.write(score_rows(2)), "--model", tiny_model, "-o", "out.jsonl")
    assert run.wait(90) == 0
    assert len(parse_jsonl((cli.folder / "out.jsonl").read_text())) == 2


def test_run_takes_over_midway_and_gives_every_row_once(cli, backend, tiny_model):
    worker = start_worker(cli, backend, tiny_model)
    run = cli.start("run", cli.write(score_rows(ROWS)), "--model", tiny_model, "-o", "out.jsonl")
    stop_engine_midway(backend, worker)
    wait_until(lambda: "of 1,500 rows" in run.log.read_text(), "the command to wait")
    kill(worker)
    assert run.wait(90) == 0
    assert "so it goes on here" in run.log.read_text()
    results = parse_jsonl((cli.folder / "out.jsonl").read_text())
    assert [result["custom_id"] for result in results] == [str(number) for number in range(ROWS)]


def test_the_client_takes_over_from_another_host_when_the_lease_ends(cli, backend, tiny_model):
    cli.environment["OVBATCH_LEASE_SECONDS"] = "4"
    worker = start_worker(cli, backend, tiny_model)
    cli("submit", cli.write(score_rows(ROWS)), "--model", tiny_model)
    job = stop_engine_midway(backend, worker)
    client = cli.start(job.id, program=(sys.executable, "-c", WAIT_IN_PYTHON))
    (lock,) = (cli.folder / "home/workers").iterdir()
    lock.unlink()
    kill(worker)
    assert client.wait(90) == 0, client.log.read_text()


def test_a_cancel_ends_and_a_retry_runs_here_once_the_worker_is_killed(cli, backend, tiny_model):
    worker = start_worker(cli, backend, tiny_model)
    cli("submit", cli.write(score_rows(ROWS)), "--model", tiny_model)
    job = stop_engine_midway(backend, worker)
    assert backend.jobs.cancel(job.id).status == "cancelling"
    watch = cli.start("status", job.id, "--watch")
    kill(worker)
    assert watch.wait(90) == 1
    assert "cancelled" in watch.log.read_text()
    assert "1,500 of 1,500 succeeded" in cli("retry", job.id).stderr


@pytest.mark.parametrize("fault", [{"problem": "the disk is full"}, {"fingerprint": "another"}], ids=str)
def test_a_living_worker_that_cannot_run_the_job_is_not_waited_for(cli, backend, tiny_model, fault):
    cli.run([{"prompt": "a", "max_tokens": 500}], tiny_model, status=3)
    (job,) = backend.jobs.newest()
    facts = {"model": tiny_model, "precision": "exact", "fingerprint": job.fingerprint, "device": "CPU"} | fault
    backend.workers.register("elsewhere", [Registration(id="elsewhere", **facts)])
    assert "1 of 1 succeeded" in cli("retry", job.id, "--max-tokens", 2).stderr


def test_a_model_that_only_the_dead_worker_had_ends_the_wait_and_keeps_the_job(cli, backend, tiny_model):
    cli.environment["OVBATCH_LEASE_SECONDS"] = "4"
    worker = start_worker(cli, backend, f"./only-there={tiny_model}")
    run = cli.start("run", cli.write(score_rows(ROWS)), "--model", "./only-there", "-o", "out.jsonl")
    job = stop_engine_midway(backend, worker)
    wait_until(lambda: "of 1,500 rows" in run.log.read_text(), "the command to wait")
    kill(worker)
    assert run.wait(90) == 1
    assert "is kept, but no worker can run it" in run.log.read_text()
    assert backend.jobs.get(job.id).status == "in_progress"


def test_a_wait_for_a_job_whose_submitter_was_killed_ends(cli, backend):
    code = (
        "import os; from ovbatch_core.backend import Backend; from ovbatch_core.settings import read_settings;"
        "from ovbatch_core.domain.jobs import NewJob;"
        "Backend(read_settings()).jobs.create(NewJob(input_name='rows')); os.kill(os.getpid(), 9)"
    )
    cli.environment["OVBATCH_LEASE_SECONDS"] = "2"
    assert cli.start(program=(sys.executable, "-c", code)).wait() == -signal.SIGKILL
    (job,) = backend.jobs.newest()
    watch = cli.start("status", job.id, "--watch")
    assert watch.wait(90) == 1
    assert "the submitter stopped" in watch.log.read_text()
