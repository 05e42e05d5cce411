"""The cluster as its operator and its users meet it, through the installed command."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import sqlalchemy as sa

from tests.cluster.cluster import Cluster, score_rows
from tests.support.command_line import parse_jsonl, wait_until
from tests.support.servers import free_port
from tests.support.tiny_models import tiny_llama


def start(cluster, model, *flags):
    worker = cluster.cli.start("worker", "--model", model, *flags)

    def is_listed():
        assert worker.poll() is None, worker.log.read_text()
        return any(f"-{worker.pid}-" in seen.registration.id for seen in cluster.backend.workers.statuses())

    wait_until(is_listed, "the worker to register")
    return worker


def test_run_goes_through_two_celery_workers_and_s3(cluster_cli, s3, tiny_model, tiny):
    cluster_cli.environment["OVBATCH_STORAGE_URL"] = s3.new_bucket()("ovbatch")
    cluster, rows = Cluster(cluster_cli, tiny_model, tiny), score_rows(900)
    cpu = min(os.sched_getaffinity(0))
    with cluster.backend:
        pinned = start(cluster, f"tiny={tiny_model}", "--cpus", cpu)
        start(cluster, f"tiny={tiny_model}", "--threads", 1)
        listed = json.loads(cluster_cli("workers", "--json").stdout)
        assert [(entry["model"], entry["device"], entry["is_alive"]) for entry in listed] == [("tiny", "CPU", True)] * 2
        assert cluster.engine_of(pinned).cpu_affinity() == [cpu]
        assert [result["custom_id"] for result in cluster_cli.run(rows, "tiny")] == [str(row["id"]) for row in rows]
        (job,) = cluster.backend.jobs.newest()
        cluster.adopt(job.id, rows)
        cluster.check_whole(job.id)
        assert job.fingerprint == listed[0]["fingerprint"]
        assert "is completed" in cluster_cli("status", job.id, "--watch").stdout
        assert "FAIL" not in cluster_cli("doctor").stdout
        cluster_cli("gc")
        cluster.check_whole(job.id)
        cluster_cli("delete", job.id)
        assert cluster.backend.storage.names_in("jobs") == []
        assert not (cluster_cli.folder / "home" / "storage").exists()


def test_a_job_that_waits_says_why(cluster, tmp_path):
    cluster.cli.environment["OVBATCH_MODEL_CACHE"] = str(tmp_path / "cache")
    faulty = cluster.start_worker()
    job = cluster.submit(score_rows(700, held=250))
    cluster.stall(faulty)
    assert "in flight on 1 worker" in cluster.cli("status", job).stdout
    assert f"working on {job}" in cluster.cli("workers").stdout
    faulty.terminate()
    faulty.wait()

    start(cluster, f"other={cluster.model}")
    assert "no worker serves tiny (served: other)" in cluster.cli("status", job).stdout

    broken = shutil.copytree(cluster.model, tmp_path / "broken")
    (broken / "config.json").write_text("{")
    cluster.cli("worker", "--model", f"tiny={broken}", status=2)
    assert "config.json" in cluster.cli.status(job)["waiting_reason"]

    done = cluster.job(job).counts.finished
    start(cluster, f"tiny={tiny_llama(tmp_path / 'retrained', seed=1)}")
    assert "fingerprint" in cluster.cli.status(job)["waiting_reason"]
    later = cluster.cli("submit", cluster.cli.write(score_rows(2)), "--model", "tiny").stdout.strip()
    assert len(parse_jsonl(cluster.cli("results", later, "--wait").stdout)) == 2
    assert cluster.job(job).counts.finished == done, "the job mixed two models' answers"


def test_a_model_that_will_not_load_stops_its_worker_and_is_named(cluster, tmp_path):
    cluster.cli.environment["OVBATCH_MODEL_CACHE"] = str(tmp_path / "cache")
    worker = start(cluster, f"tiny={cluster.model}")
    next((tmp_path / "cache").glob("*/openvino_model.xml")).write_text("damaged")
    job = cluster.submit(score_rows(2))
    assert worker.wait(120) == 2
    assert "cannot load the model" in cluster.cli.status(job)["waiting_reason"]
    assert [(shard.state, shard.suspect) for shard in cluster.shards(job)] == [("waiting", False)]
    assert not [child for child in psutil.process_iter(["ppid"]) if child.info["ppid"] == worker.pid]


def test_several_upgrades_at_once_and_a_database_that_is_newer(cluster_cli):
    with ThreadPoolExecutor() as pool:
        reports = [done.stdout for done in pool.map(lambda _: cluster_cli("db", "upgrade"), range(4))]
    assert sum("now has" in report for report in reports) == 1
    with cluster_cli.backend() as backend, backend.database.writing() as connection:
        connection.execute(sa.text("UPDATE ovbatch_version SET version_num = '9999'"))
    for command in (["list"], ["db", "upgrade"]):
        assert "schema 9999, which is newer" in cluster_cli(*command, status=2).stderr


def test_no_password_reaches_a_message(cli):
    cli.environment["OVBATCH_BROKER_URL"] = f"redis://:hunter2@127.0.0.1:{free_port()}/0"
    report = cli("doctor", status=1).stdout
    cli.environment["OVBATCH_DATABASE_URL"] = f"postgresql://me:hunter2@127.0.0.1:{free_port()}/jobs"
    report += cli("list", status=1).stderr
    assert "cannot use the broker" in report
    assert "cannot use the database" in report
    assert "hunter2" not in report
