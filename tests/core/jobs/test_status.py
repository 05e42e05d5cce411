from types import SimpleNamespace

import pytest

from ovbatch_core.domain.jobs import Status
from ovbatch_core.domain.workers import Registration, WorkerStatus
from ovbatch_core.jobs.status import activity, waiting_reason


def job(model="org/Small", precision="exact"):
    return SimpleNamespace(id="mine", model=model, precision=precision, fingerprint=None, status=Status.IN_PROGRESS)


def worker(name, *, is_alive=True, problem=None, **rows):
    served = Registration(id=name, model="org/Small", precision="exact", fingerprint="f", device="CPU", problem=problem)
    return WorkerStatus(registration=served, silent_seconds=0, is_alive=is_alive, shards_held=len(rows), rows_held=rows)


@pytest.mark.parametrize(
    ("workers", "words"),
    [
        ([worker("a", mine=5, other=9), worker("b", mine=2)], "7 rows are in flight on 2 workers"),
        ([worker("a"), worker("b", mine=2, is_alive=False)], "on 1 worker; b is silent"),
        ([worker("a"), worker("b", mine=2, problem="the disk is full")], "b is stuck: the disk is full"),
        ([worker("a", other=9)], "waits its turn, while its workers run other"),
        ([worker("a")], "its workers are idle"),
    ],
)
def test_a_job_says_what_its_workers_do(workers, words):
    assert waiting_reason(job(), workers) is None
    assert words in activity(job(), workers)


@pytest.mark.parametrize(
    ("wanted", "words"),
    [
        (job(precision="int8"), "org/Small at int8 (served: org/Small at exact); start one"),
        (job("small"), "(served: org/Small); names must match exactly"),
        (job("org/Large"), "start one with: ovbatch worker --model org/Large"),
    ],
)
def test_a_job_that_nobody_serves_says_what_differs(wanted, words):
    assert words in waiting_reason(wanted, [worker("a")])
