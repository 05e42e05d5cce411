import pytest

from ovbatch_core.domain.questions import YES_OR_NO, Question
from ovbatch_core.domain.results import Result
from ovbatch_core.errors import ErrorCode, NotFoundError, RowError
from ovbatch_core.jobs.service import JobService
from ovbatch_core.storage import job_files
from tests.support.job_fixture import answer, vector_of
from tests.support.made_up_results import FINGERPRINT, finish

pytestmark = pytest.mark.usefixtures("small_windows")


def offered(job_fixture, job):
    """What a worker finds with each row, by the row's number."""
    copies = {}

    def note(row):
        copies[row.number] = row.earlier
        return answer(row)

    finish(job_fixture.backend, job, note)
    return [copies[number] for number in sorted(copies)]


def test_unchanged_rows_get_their_results_wherever_they_moved_and_outlive_the_earlier_job(job_fixture):
    earlier = job_fixture.run([{"id": number, "text": text} for number, text in enumerate("abcdefg")])
    job = job_fixture.submit(
        job_fixture.save("new.csv", "text,note\ng,1\nedited,2\na,3\nd,4\na,5\n"), options={"reuse": earlier.id}
    )
    JobService(job_fixture.backend).delete(earlier.id)
    copies = [copy and (copy.fingerprint, copy.result.vectors[0]) for copy in offered(job_fixture, job)]
    assert copies == [text and (FINGERPRINT, vector_of(text).tobytes()) for text in ("g", None, "a", "d", "a")]


def test_a_row_whose_options_format_1_took_no_notice_of_is_not_reused(job_fixture, monkeypatch):
    monkeypatch.setitem(job_files._FORMAT, "ovbatch.format", "1")
    rows = [{"prompt": "a"}, {"prompt": "b", "sampling_params": {"max_tokens": 3}}]
    job = job_fixture.submit(rows, options={"reuse": job_fixture.run(rows).id})
    assert [bool(copy) for copy in offered(job_fixture, job)] == [True, False]


def test_failures_unseeded_samples_and_changed_options_are_not_reused(job_fixture):
    def failing(row):
        fault = RowError(ErrorCode.ENGINE_CRASHED, "crashed")
        return Result.failure(row.number, row.place, fault) if row.number == 0 else answer(row)

    rows = [{"prompt": "a"}, {"prompt": "b", "temperature": 1}, {"prompt": "c", "temperature": 1, "seed": 1}]
    earlier = job_fixture.run([*rows, {"prompt": "d"}], failing)
    job = job_fixture.submit([*rows, {"prompt": "d", "max_tokens": 3}], options={"reuse": earlier.id})
    assert [bool(copy) for copy in offered(job_fixture, job)] == [False, False, True, False]


@pytest.mark.parametrize(
    ("options", "precision", "reason"),
    [({"prefix": "query: "}, "exact", "--prefix"), ({"chunk": 9}, "exact", "--chunk"), ({}, "int8", "--precision")],
)
def test_a_job_that_would_answer_differently_reuses_nothing_and_says_why(
    job_fixture, caplog, options, precision, reason
):
    earlier = job_fixture.run([{"text": "a"}])
    job = job_fixture.submit([{"text": "a"}], options={"reuse": earlier.id, **options}, precision=precision)
    assert offered(job_fixture, job) == [None]
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("before", "after", "calibrates", "is_reused"),
    [
        ("auto", "exact", False, False),
        ("exact", "auto", True, True),
        ("auto", "auto", False, True),
        ("auto", "auto", True, False),
    ],
)
def test_a_draft_is_reused_only_where_its_margin_still_holds(job_fixture, before, after, calibrates, is_reused):
    asked = {"questions": [Question("predicate", "Is it?", YES_OR_NO)]}
    earlier = job_fixture.run([{"text": "a"}], options=asked, precision=before)
    options = asked | {"reuse": earlier.id, "calibrate": calibrates}
    (copy,) = offered(job_fixture, job_fixture.submit([{"text": "a"}], options=options, precision=after))
    assert bool(copy) == is_reused


def test_another_truncation_costs_only_the_rows_that_were_cut(job_fixture):
    rows = [{"text": "short"}, {"text": "long"}]
    earlier = job_fixture.run(rows, lambda row: Result(row=row.number, vectors=(bytes(16),), truncated=row.number == 1))
    job = job_fixture.submit(rows, options={"reuse": earlier.id, "truncate": "left"})
    assert [bool(copy) for copy in offered(job_fixture, job)] == [True, False]


def test_a_row_that_a_retry_may_have_changed_is_not_reused(job_fixture):
    rows = [{"prompt": "a", "max_tokens": 5}, {"prompt": "b", "max_tokens": 9}]
    earlier = job_fixture.run(rows)
    job_fixture.backend.jobs.retry(earlier.id, {"max_tokens": 9})
    job = job_fixture.submit([{"prompt": "a", "max_tokens": 9}, *rows], options={"reuse": earlier.id})
    assert [bool(copy) for copy in offered(job_fixture, job)] == [False, False, True]


def test_an_unknown_job_is_refused(job_fixture):
    with pytest.raises(NotFoundError, match="batch_none"):
        job_fixture.submit([{"text": "a"}], options={"reuse": "batch_none"})
