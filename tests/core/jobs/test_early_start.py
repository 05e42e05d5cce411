"""Work starts while the input is being read, and a reading that broke off is taken up."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ovbatch.connections.base import WorkerOptions
from ovbatch.connections.database import DatabaseConnection
from ovbatch.connections.submission import Submission
from ovbatch_core.errors import UsageError
from ovbatch_core.jobs.service import JobService
from ovbatch_core.readers.detect import read_rows
from tests.support.command_line import wait_until
from tests.support.job_fixture import WIDTH, answer
from tests.support.made_up_results import finish

ROWS = [{"id": number, "text": "" if number in (1, 7) else f"text {number}"} for number in range(11)]

pytestmark = pytest.mark.usefixtures("small_windows")


def reading(job_fixture, rows=ROWS, **choices):
    submission = Submission(job_fixture.save("rows.jsonl", rows), model="model")
    with submission.open() as source:
        yield from JobService(job_fixture.backend).read_in(submission.new_job("key"), source.records(), **choices)


def test_each_window_runs_as_soon_as_it_is_read(job_fixture):
    jobs = [finish(job_fixture.backend, job, answer, WIDTH) for job in reading(job_fixture)]
    assert [(job.counts.finished, job.status.value) for job in jobs] == [
        *((rows, "in_progress") for rows in (3, 6, 9)),
        (11, "completed"),
    ]
    assert job_fixture.results(jobs[-1]) == job_fixture.results(job_fixture.run(ROWS))


@pytest.mark.parametrize("windows", [1, 2, 3])
def test_a_reading_that_broke_off_goes_on_and_computes_nothing_twice(job_fixture, windows):
    computed = []

    def counting(row):
        computed.append(row.number)
        return answer(row)

    steps = reading(job_fixture)
    for _ in range(windows):
        first = finish(job_fixture.backend, next(steps), counting, WIDTH)
    steps.close()
    assert job_fixture.backend.jobs.get(first.id).status == "failed"
    *_, job = reading(job_fixture)
    job = finish(job_fixture.backend, job, counting, WIDTH)
    assert (job.id, job.counts.failed, sorted(computed)) == (first.id, 2, [0, 2, 3, 4, 5, 6, 8, 9, 10])
    assert job_fixture.results(job) == job_fixture.results(job_fixture.run(ROWS))


def test_strict_judges_the_whole_file_first(job_fixture):
    good = [{"text": "a"}] * 10
    with pytest.raises(UsageError, match="line 11"):
        next(reading(job_fixture, [*good, {"text": ""}], strict=True))
    assert job_fixture.backend.jobs.newest() == []
    assert next(reading(job_fixture, good, strict=True)).total == 10


def test_the_same_command_resumes_a_killed_submitter(cli, job_fixture):
    total = 25 * 8192
    path = job_fixture.save("rows.jsonl", "".join(f'{{"text": "{number}"}}\n' for number in range(total)))
    process = cli.start("submit", path, "--model", "model")
    (begun,) = wait_until(lambda: [job for job in job_fixture.backend.jobs.newest() if job.total], "a first window")
    process.kill()
    process.wait()
    assert job_fixture.backend.jobs.get(begun.id).has_unread_input
    assert cli("submit", path, "--model", "model").stdout.strip() == begun.id
    job = job_fixture.backend.jobs.get(begun.id)
    assert (job.total, job.windows, job.has_unread_input) == (total, 25, False)


@pytest.mark.parametrize(
    ("key", "edit", "resumes"), [("1.0", [], True), ("1.0", ROWS[:1], False), ("submit-", [], False)]
)
def test_run_knows_a_folders_job_by_its_rows(job_fixture, monkeypatch, key, edit, resumes):
    """The earlier job is as version 1.0 left it, with a key that is not made today and with no origins."""
    monkeypatch.setattr(DatabaseConnection, "_needs_embedded_worker", lambda *_: False)
    (folder := job_fixture.folder / "data").mkdir()
    pq.write_table(pa.Table.from_pylist(ROWS), part := folder / "part-0.parquet")
    submission = Submission(folder, model="model")
    earlier = JobService(job_fixture.backend).submit(submission.new_job(key), read_rows(part))
    pq.write_table(pa.Table.from_pylist(ROWS + edit), part)
    connection = DatabaseConnection(job_fixture.backend, WorkerOptions())
    job = connection.submit_or_resume(submission)
    wait_until(lambda: not connection.status(job.id).has_unread_input)
    assert (job.id == earlier.id) == resumes
