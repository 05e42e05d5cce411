import pytest

from benchmarks.made_up_results import FINGERPRINT, finish
from ovbatch_core.domain.results import Result
from ovbatch_core.errors import ErrorCode, NotFoundError, RowError
from ovbatch_core.jobs.service import JobService
from ovbatch_core.storage import job_files
from tests.formats.desk import answer, vector_of

pytestmark = pytest.mark.usefixtures("small_windows")


def offered(desk, job):
    """What a worker finds with each row, by the row's number."""
    copies = {}

    def note(row):
        copies[row.number] = row.earlier
        return answer(row)

    finish(desk.backend, job, note)
    return [copies[number] for number in sorted(copies)]


def test_unchanged_rows_get_their_results_wherever_they_moved_and_outlive_the_earlier_job(desk):
    earlier = desk.run([{"id": number, "text": text} for number, text in enumerate("abcdefg")])
    job = desk.submit(desk.save("new.csv", "text,note\ng,1\nedited,2\na,3\nd,4\na,5\n"), options={"reuse": earlier.id})
    JobService(desk.backend).delete(earlier.id)
    copies = [copy and (copy.fingerprint, copy.result.vectors[0]) for copy in offered(desk, job)]
    assert copies == [text and (FINGERPRINT, vector_of(text).tobytes()) for text in ("g", None, "a", "d", "a")]


def test_a_row_whose_options_format_1_took_no_notice_of_is_not_reused(desk, monkeypatch):
    monkeypatch.setitem(job_files._FORMAT, "ovbatch.format", "1")
    rows = [{"prompt": "a"}, {"prompt": "b", "sampling_params": {"max_tokens": 3}}]
    job = desk.submit(rows, options={"reuse": desk.run(rows).id})
    assert [bool(copy) for copy in offered(desk, job)] == [True, False]


def test_failures_unseeded_samples_and_changed_options_are_not_reused(desk):
    def failing(row):
        fault = RowError(ErrorCode.ENGINE_CRASHED, "crashed")
        return Result.failure(row.number, row.line, fault) if row.number == 0 else answer(row)

    rows = [{"prompt": "a"}, {"prompt": "b", "temperature": 1}, {"prompt": "c", "temperature": 1, "seed": 1}]
    earlier = desk.run([*rows, {"prompt": "d"}], failing)
    job = desk.submit([*rows, {"prompt": "d", "max_tokens": 3}], options={"reuse": earlier.id})
    assert [bool(copy) for copy in offered(desk, job)] == [False, False, True, False]


@pytest.mark.parametrize(
    ("options", "precision", "reason"),
    [({"prefix": "query: "}, "exact", "--prefix"), ({"chunk": 9}, "exact", "--chunk"), ({}, "int8", "--precision")],
)
def test_a_job_that_would_answer_differently_reuses_nothing_and_says_why(desk, caplog, options, precision, reason):
    earlier = desk.run([{"text": "a"}])
    job = desk.submit([{"text": "a"}], options={"reuse": earlier.id, **options}, precision=precision)
    assert offered(desk, job) == [None]
    assert reason in caplog.text


def test_another_truncation_costs_only_the_rows_that_were_cut(desk):
    rows = [{"text": "short"}, {"text": "long"}]
    earlier = desk.run(rows, lambda row: Result(row=row.number, vectors=(bytes(16),), truncated=row.number == 1))
    job = desk.submit(rows, options={"reuse": earlier.id, "truncate": "left"})
    assert [bool(copy) for copy in offered(desk, job)] == [True, False]


def test_a_row_that_a_retry_may_have_changed_is_not_reused(desk):
    rows = [{"prompt": "a", "max_tokens": 5}, {"prompt": "b", "max_tokens": 9}]
    earlier = desk.run(rows)
    desk.backend.jobs.retry(earlier.id, {"max_tokens": 9})
    job = desk.submit([{"prompt": "a", "max_tokens": 9}, *rows], options={"reuse": earlier.id})
    assert [bool(copy) for copy in offered(desk, job)] == [False, False, True]


def test_an_unknown_job_is_refused(desk):
    with pytest.raises(NotFoundError, match="batch_none"):
        desk.submit([{"text": "a"}], options={"reuse": "batch_none"})
