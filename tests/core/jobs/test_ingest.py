import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import CompletionRequest, Sampling, ScoreRequest, TextRequest
from ovbatch_core.errors import ErrorCode, UsageError
from ovbatch_core.jobs.sharding import plan_shards
from ovbatch_core.jobs.validation import RefusedInputError
from ovbatch_core.storage.job_files import JOBS_FOLDER
from tests.support.job_fixture import jsonl


def line(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "m", "prompt": "Hi", **body}}


@pytest.mark.usefixtures("small_windows")
def test_each_bad_row_has_its_code_and_its_line_and_is_reported_at_once(job_fixture, caplog):
    rows = [
        (line("a"), None),
        ("no object", "invalid_row"),
        (line("b", "/v1/moderations"), "unknown_url"),
        (line("c", stream=True), "unsupported_field"),
        (line("a"), "duplicate_custom_id"),
        (line("d", model="other"), "model_mismatch"),
        ({"prompt": "a plain row"}, "invalid_row"),
        (line("e", prompt=""), "empty_input"),
        (line("f", n=129), "invalid_value"),
        (line("g", prompt="\ud83c"), "invalid_text"),
        (line("nul\0", prompt="a\0b", max_tokens=10**400), None),
    ]
    job = job_fixture.run([row for row, _ in rows], model=None)
    assert (job.model, job.status, job.windows) == ("m", "completed", 4)
    assert job.counts.failures == Counter(code for _, code in rows if code)
    assert "9 of 11 rows cannot run:\n  line 2: " in caplog.text
    assert "and 4 more" in caplog.text
    results = job_fixture.results(job)
    assert [result["error"] and result["error"]["code"] for result in results] == [code for _, code in rows]
    assert all(r["error"]["message"].startswith(f"line {n}: ") for n, r in enumerate(results, 1) if r["error"])
    assert results[-1]["custom_id"] == "nul\0"


def test_gaps_in_a_corpus_fail_by_name(job_fixture):
    results = job_fixture.results(
        job_fixture.run([{"id": 1, "text": "a"}, {"id": 2, "text": ""}, {"id": 3, "text": None}])
    )
    assert [(result["custom_id"], result["error_message"]) for result in results] == [
        ("1", None),
        ("2", 'line 2: "text" is empty'),
        ("3", 'line 3: "text" is null or missing'),
    ]


def test_a_given_model_overrides_the_rows(job_fixture):
    job = job_fixture.submit([line("a"), line("b", model="other")], model="mine")
    assert (job.model, job.counts.failed) == ("mine", 0)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize(
    ("content", "choices", "message"),
    [
        (" \n", {}, "has no rows"),
        ("not json\n", {}, "no row that can be read; line 1"),
        ('{"question": "a"}\n' * 4, {}, "line 1: .* --text-column"),
        ('{"question": "a", "choices": ["b"]}\n', {}, '"choices" goes with "context"'),
        ('{"text": "a"}\n', {"model": None}, "pass --model"),
        ('{"text": "a"}\n' * 7 + '{"text": 5}', {"strict": True}, "1 of 8 rows cannot run:\n  line 8"),
    ],
)
def test_a_refused_file_leaves_no_job_and_no_files(job_fixture, content, choices, message):
    with pytest.raises(UsageError, match=message):
        job_fixture.submit(job_fixture.save("rows.jsonl", content), **choices)
    assert (job_fixture.backend.jobs.newest(), job_fixture.backend.storage.names_in(JOBS_FOLDER)) == ([], [])


def test_a_strict_refusal_lists_its_faults(job_fixture):
    with pytest.raises(RefusedInputError) as refusal:
        job_fixture.submit(job_fixture.save("rows.jsonl", jsonl([line("a"), line("a")]) + "{"), strict=True)
    assert [(fault.line, fault.code) for fault in refusal.value.faults] == [
        (2, "duplicate_custom_id"),
        (3, "invalid_json"),
    ]


def test_a_gold_that_names_no_choice_draws_a_warning(job_fixture, caplog):
    job_fixture.submit([{"context": "a", "choices": [" b", " c"], "gold": gold} for gold in (1, "c", None, "", 2, "B")])
    (warning,) = caplog.messages
    assert re.match(r'line 5: "gold" is neither .* 2 in all', warning)


def test_an_answer_under_another_name_draws_a_warning(job_fixture):
    job_fixture.rows("rows.jsonl", [{"context": "a", "choices": [" b", " c"], "Answer": 1}])
    assert job_fixture.warnings == ['"Answer" is only carried through; for an accuracy, name it "gold"']


def test_rows_with_long_answers_make_shorter_windows(job_fixture):
    rows = [{"prompt": str(number), "max_tokens": 1000} for number in range(30)]
    assert job_fixture.submit(rows).windows == 1
    assert job_fixture.submit([row | {"logprobs": 20} for row in rows]).windows > 3


def shards_of(requests, budget):
    return list(plan_shards(requests.__getitem__, [request.cost(JobOptions()) for request in requests], budget))


TEXTS = st.text("ab ", min_size=1, max_size=4)
REQUESTS = (
    st.builds(TextRequest, TEXTS, st.none())
    | st.builds(ScoreRequest, TEXTS, st.tuples(TEXTS))
    | st.builds(CompletionRequest, st.tuples(TEXTS), st.sampled_from([Sampling(max_tokens=2), Sampling(max_tokens=9)]))
)


@given(st.lists(REQUESTS, max_size=40), st.integers(1, 30))
def test_each_request_is_in_one_shard_and_identical_ones_are_in_the_same(requests, budget):
    shards = shards_of(requests, budget)
    assert sorted(index for shard in shards for index in shard) == list(range(len(requests)))
    homes = {(repr(requests[index]), home) for home, shard in enumerate(shards) for index in shard}
    assert len(homes) == len(set(map(repr, requests)))


def test_copies_cost_nothing_but_unseeded_samples_are_no_copies():
    def copies(**sampling):
        return [CompletionRequest(("Hi",), Sampling(max_tokens=40, **sampling))] * 6

    assert len(shards_of(copies(), 100)) == len(shards_of(copies(temperature=1, seed=1), 100)) == 1
    assert [len(shard) for shard in shards_of(copies(temperature=1), 100)] == [2, 2, 2]


def test_a_common_prefix_shares_a_shard_and_is_paid_for_once():
    requests = [ScoreRequest(f"{passage * 400} {question}", ("?",)) for question in range(5) for passage in "ab"]
    assert shards_of(requests, 150) == [[0, 2, 4, 6, 8], [1, 3, 5, 7, 9]]


def test_the_manual_lists_every_error_code():
    manual = (Path(__file__).parents[3] / "docs" / "input-and-output.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| `(\w+)`", manual.partition("## Error codes")[2].partition("## ")[0], re.MULTILINE)
    assert sorted(listed) == sorted(code.value for code in ErrorCode)


def test_an_openai_line_stays_one_beside_a_column_named_like_a_plain_input(job_fixture):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}, "text": "a note"}
    assert job_fixture.submit([line]).shape == "openai"
