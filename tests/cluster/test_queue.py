"""Redis carries the work to real workers, Celery's tools show it, and nothing that happens to Redis stops it."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from ovbatch_core.broker import WORK_TASK, queue_name
from ovbatch_core.work_queue import QUEUE_DEPTH
from tests.cluster.cluster import Cluster, score_rows
from tests.cluster.faulty import ONLY_MESSAGES, PACE
from tests.support.command_line import wait_until
from tests.support.network import Link
from tests.support.servers import PgBouncer, require

QUEUE = queue_name("tiny", "exact")
SMALL = 600  # tokens, for shards of 20 rows
GONE, BACK = "asking the database for work until it is back", "is back."


def start_consuming(cluster, **environment):
    worker = cluster.start_worker(**environment)
    wait_until(lambda: cluster.backend.broker.app.control.ping(timeout=0.3), "Celery to answer")
    return worker


def wait_for_log(worker, text, times=1):
    wait_until(lambda: worker.log.read_text().count(text) >= times, f"the worker to log {text!r}")


@contextmanager
def task_events(app):
    """Gives a function that returns the events so far, as a monitor such as Flower gets them."""
    events = []
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": events.append}, routing_key="task.#")
        with receiver.consumer_context(wakeup=False) as (listening, _, _):

            def so_far(kind):
                with suppress(socket.timeout):
                    while True:
                        listening.drain_events(timeout=0.2)
                return [event for event in events if event["type"] == kind]

            so_far(None)
            yield so_far


def test_celerys_tools_show_a_task_from_its_claim_to_its_commit(cluster, redis):
    app = cluster.backend.broker.app
    worker = start_consuming(cluster, **{ONLY_MESSAGES: 1})
    with task_events(app) as events:
        job = cluster.submit(score_rows(300, held=300))
        cluster.stall(worker)
        wait_until(lambda: all(shard.owner for shard in cluster.shards(job)), "both shards to be leased")
        leased = sorted(shard.id for shard in cluster.shards(job))
        inspect = [sys.executable, "-m", "celery", "--broker", redis.url, "inspect", "active", "--json"]
        ((name, active),) = json.loads(subprocess.run(inspect, capture_output=True, check=True).stdout).items()
        assert name == f"ovbatch@{cluster.shards(job)[0].owner}"
        shown = sorted((task["name"], task["args"], task["kwargs"]) for task in active)
        assert shown == [(WORK_TASK, [shard, job], {"leased": [shard]}) for shard in leased]
        assert not [event for event in events("task-succeeded") if event["result"] != "[]"]

        cluster.open()
        cluster.check_whole(job)
        wait_until(lambda: {f"[{shard}]" for shard in leased} <= {e["result"] for e in events("task-succeeded")})
        ended = {event["result"]: event for event in events("task-succeeded")}
    for shard in cluster.shards(job):
        event = ended[f"[{shard.id}]"]
        assert event["timestamp"] - event["runtime"] < shard.committed_at < event["timestamp"]

    app.control.shutdown()
    assert worker.wait(60) == 0
    assert not cluster.backend.workers.statuses()


def test_a_busy_worker_leaves_messages_in_redis_and_a_higher_priority_is_next(cluster, redis):
    low = cluster.submit(score_rows(4000))
    assert redis.queued_shards(QUEUE) == [(shard.id, low) for shard in cluster.shards(low)[:QUEUE_DEPTH]]
    worker = start_consuming(cluster, **{PACE: 0.1})
    wait_until(lambda: cluster.job(low).counts.finished and len(redis.queued_shards(QUEUE)) == QUEUE_DEPTH)
    cluster.signal_all(worker, signal.SIGSTOP)
    urgent = cluster.submit(score_rows(3), priority=1)
    assert redis.queued_shards(QUEUE)[0] == (cluster.shards(urgent)[0].id, urgent)
    claimed_before = sum(shard.token for shard in cluster.shards(low))
    cluster.signal_all(worker, signal.SIGCONT)
    cluster.check_whole(urgent)
    began = cluster.job(urgent).started_at
    # One more may have been on its way to the worker.
    assert sum((shard.leased_at or shard.committed_at or began) < began for shard in cluster.shards(low)) <= (
        claimed_before + 1
    )


def test_lost_repeated_reordered_and_unnamed_messages_do_no_harm(cluster, redis):
    job = cluster.submit(score_rows(300), shard_tokens=SMALL)
    redis.change_queue(QUEUE, lambda messages: messages[1::2][::-1] * 3)
    for arguments in ((), (10**9, "gone"), ("nonsense",)):
        cluster.backend.broker.app.send_task(WORK_TASK, arguments, queue=QUEUE)
    worker = cluster.start_worker()
    wait_until(lambda: cluster.job(job).counts.finished)
    redis.flush()
    cluster.check_whole(job)
    assert sum(shard.size for shard in cluster.shards(job)) == 300
    assert "dropped" not in worker.log.read_text()
    assert "Traceback" not in worker.log.read_text()


def test_work_goes_on_while_redis_is_down_frozen_or_cut_off(cluster, redis):
    with Link(redis.port) as link:
        worker = start_consuming(cluster, OVBATCH_BROKER_URL=f"redis://127.0.0.1:{link.port}/0")
        outages = [
            (redis.stop, redis.start),
            (lambda: redis.send_signal(signal.SIGSTOP), lambda: redis.send_signal(signal.SIGCONT)),
            (link.cut, lambda: link.mend(reset=True)),
        ]
        for number, (begin, end) in enumerate(outages, 1):
            begin()
            try:
                wait_for_log(worker, GONE, number)
                cluster.check_whole(cluster.submit(score_rows(5)))
            finally:
                end()
            wait_for_log(worker, f"0 {BACK}", number)
        with task_events(cluster.backend.broker.app) as events:
            cluster.check_whole(job := cluster.submit(score_rows(5)))
            wait_until(lambda: f"[{cluster.shards(job)[0].id}]" in [e["result"] for e in events("task-succeeded")])
    assert "Traceback" not in worker.log.read_text()


def test_a_worker_cut_off_from_postgres_loses_its_shards_to_another_and_then_goes_on(cluster, postgres):
    with Link(postgres.port) as link:
        url = cluster.backend.settings.database_url.replace(f":{postgres.port}/", f":{link.port}/")
        cut_off, job = cluster.start_worker(OVBATCH_DATABASE_URL=url), cluster.submit(score_rows(300, held=150))
        cluster.stall(cut_off)
        link.cut()
        cluster.open()
        other = cluster.start_worker()
        cluster.check_whole(job)
        other.terminate()
        other.wait()
        link.mend(reset=True)
        cluster.check_whole(cluster.submit(score_rows(5)))
        assert "its results are dropped" in cut_off.log.read_text()
        cluster.check_whole(job)


def test_it_all_works_through_pgbouncer_in_transaction_mode(cli, postgres, redis_url, tiny_model, tiny):
    require(PgBouncer.program, PgBouncer.package)
    with PgBouncer(postgres) as bouncer:
        cli.environment.update(OVBATCH_DATABASE_URL=bouncer.new_database(), OVBATCH_BROKER_URL=redis_url)
        assert "now has" in cli("db", "upgrade").stdout
        cluster = Cluster(cli, tiny_model, tiny)
        with cluster.backend:
            workers, job = (
                [cluster.start_worker() for _ in range(2)],
                cluster.submit(score_rows(300), shard_tokens=SMALL),
            )
            cluster.check_whole(job)
            cli("results", job, "--to-table", "scores")
            assert "FAIL" not in cli("doctor").stdout
            cli("delete", job)
            limit = cluster.backend.database.scalars(sa.text("SHOW idle_in_transaction_session_timeout"))
            assert limit == ["0"], "a setting has leaked into a session that other clients share"
        for worker in workers:
            assert "cannot use the database" not in worker.log.read_text()


def test_a_worker_that_exits_when_idle_finishes_the_work_first(cluster):
    job, health = cluster.submit(score_rows(300), shard_tokens=SMALL), cluster.cli.folder / "alive"
    flags = ("--model", f"tiny={cluster.model}", "--exit-when-idle", 0)
    worker = cluster.cli.start("worker", *flags, "--health-file", health)
    assert worker.wait(120) == 0, worker.log.read_text()
    assert cluster.job(job).status == "completed"
    assert health.exists()
    assert not cluster.backend.workers.statuses()
    assert "cannot write --health-file" in cluster.cli("worker", *flags, "--health-file", "no/folder", status=2).stderr
