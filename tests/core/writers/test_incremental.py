"""Results land in a table as they finish, each once."""

import pytest

from ovbatch_core.db.shards import Shards
from ovbatch_core.writers.sql.dialects.base import Target
from ovbatch_core.writers.sql.incremental import IncrementalLoad
from ovbatch_core.writers.sql.upsert import TableOutput
from tests.core.writers.test_sql import query
from tests.support.job_fixture import WIDTH, answer
from tests.support.made_up_results import finish

ROWS = [
    {"id": number, "text": "" if number == 4 else f"text {number}", "late": number > 6 or None} for number in range(8)
]

pytestmark = pytest.mark.usefixtures("small_windows")


def finish_one_shard(job_fixture, job):
    with pytest.MonkeyPatch.context() as patch:
        claim, turns = Shards.claim, iter([True])
        patch.setattr(Shards, "claim", lambda *given, **named: next(turns, None) and claim(*given, **named))
        finish(job_fixture.backend, job, answer, WIDTH)


def new_load(job_fixture, job, url):
    return IncrementalLoad(job_fixture.backend, job.id, TableOutput("docs", url))


def assert_equals_one_load(job_fixture, job, url):
    job_fixture.export(job_fixture.backend.jobs.get(job.id), TableOutput("whole", url))
    assert query(url, 'SELECT * FROM docs ORDER BY "row"') == query(url, 'SELECT * FROM whole ORDER BY "row"')


def test_each_shard_is_loaded_once_by_whoever_comes(job_fixture, url):
    job, sizes = job_fixture.submit(ROWS), []
    for _ in range(3):
        finish_one_shard(job_fixture, job)
        new_load(job_fixture, job, url).catch_up()
        sizes.append(query(url, "SELECT count(*) FROM docs")[0][0])
        query(url, "UPDATE docs SET prompt_tokens = 99")  # a second load would undo it
    new_load(job_fixture, job, url).finish(lambda: None)
    assert sizes == [3, 6, 8]
    assert query(url, "SELECT DISTINCT prompt_tokens FROM docs") == [(99,)]
    assert query(url, "SELECT * FROM ovbatch_loaded") == []


@pytest.mark.parametrize("statements", range(0, 28, 3))
def test_a_load_that_dies_at_any_statement_is_made_up_for(job_fixture, url, statements):
    job, execute, left = job_fixture.run(ROWS), Target.execute, iter(range(statements))

    def dying(target, statement):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return execute(target, statement)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Target, "execute", dying)
        with pytest.raises(KeyboardInterrupt):
            new_load(job_fixture, job, url).finish(lambda: None)
    new_load(job_fixture, job, url).finish(lambda: None)
    assert_equals_one_load(job_fixture, job, url)


def test_rows_that_share_an_id_wait_for_the_end(job_fixture, url, caplog):
    job = job_fixture.submit([*ROWS, {"id": 4, "text": "second try"}])
    finish_one_shard(job_fixture, job)
    (load := new_load(job_fixture, job, url)).catch_up()
    assert "some rows share an id" in caplog.text
    finish(job_fixture.backend, job, answer, WIDTH)
    load.finish(lambda: None)
    assert_equals_one_load(job_fixture, job, url)
