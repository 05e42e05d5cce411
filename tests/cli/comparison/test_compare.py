import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy import spatial, stats

from ovbatch.comparison.jobs import compare_jobs
from ovbatch.connections.base import WorkerOptions
from ovbatch.connections.database import DatabaseConnection
from ovbatch.terminal.comparison import comparison_summary
from ovbatch_core.domain.results import Generation, Likelihood, Result
from ovbatch_core.errors import OvbatchError, UsageError
from ovbatch_core.protocol.arguments import parse_arguments
from ovbatch_core.writers.destination import Output
from tests.support.command_line import parse_jsonl
from tests.support.job_fixture import JobFixture, vector_of
from tests.support.made_up_results import finish


@pytest.fixture
def jobs(cli):
    with cli.backend() as backend:
        yield Jobs(cli.folder, backend)


class Jobs(JobFixture):
    def answered(self, rows, answers, width=None, **arguments):
        """An answer is the index of the best of two, a text, a logprob, a vector, or None for a failure."""
        options, reading = parse_arguments(arguments)
        job = self.submit(rows, options=dict(options), reading=dict(reading))
        return finish(self.backend, job, lambda row: result_of(row.number, answers[row.number]), width).id

    def compare(self, first, second, output=None):
        connection = DatabaseConnection(self.backend, WorkerOptions())
        return compare_jobs(connection, first, second, output and Output(self.folder / output))

    def changes(self, first, second):
        self.compare(first, second, "changes.jsonl")
        return parse_jsonl((self.folder / "changes.jsonl").read_text())


def result_of(row, answer):
    match answer:
        case None:
            return Result(row=row, error_code="context_length_exceeded", error_message="too long")
        case int():
            return Result(row=row, likelihoods=tuple(Likelihood(-1 - (n != answer), False, 1) for n in range(2)))
        case str():
            return Result(row=row, generations=(Generation(answer, "stop"),))
        case float():
            return Result(row=row, likelihoods=(Likelihood(answer, False, 2),))
    return Result(row=row, vectors=(answer.tobytes(),))


def questions(count, **columns):
    return [{"id": f"q{n}", "context": f"Q{n}", "choices": [" no", " yes"], "gold": 1} | columns for n in range(count)]


def prompts(*texts, **columns):
    return [{"prompt": text} | {name: values[n] for name, values in columns.items()} for n, text in enumerate(texts)]


def test_the_command_pairs_by_id_and_says_that_a_difference_is_real(jobs, cli):
    rows = questions(21, correct=False, note="=1+1")
    before, after = [1] * 6 + [0] * 14 + [None], [0] + [1] * 16 + [0] * 3 + [1]
    first, second = jobs.answered(rows, before), jobs.answered(rows[::-1], after[::-1])
    found = json.loads(cli("compare", first, second, "--json").stdout)
    assert (found["first"]["value"], found["second"]["value"], found["difference"]) == (0.3, 0.8, 0.5)
    assert found["p_value"] == pytest.approx(stats.binomtest(1, 12).pvalue)
    assert 0 < found["interval"][0] < 0.5 < found["interval"][1]
    assert [found[name] for name in ("rows", "compared", "changed", "failed")] == [21, 20, 12, 1]

    shown = cli("compare", first, second, "-o", "changed.csv").stdout
    assert "The difference is real: the second job" in shown
    assert '1 that failed in the first: row 20 (id "q20"): context_length_exceeded' in shown
    with (cli.folder / "changed.csv").open(newline="") as file:
        changed = list(csv.DictReader(file))
    assert [row["custom_id"] for row in changed] == [f"q{n}" for n in (0, *range(6, 17), 20)]
    expected = {"second_row": "20", "first_answer": "yes", "second_correct": "false", "context": "Q0", "note": "'=1+1"}
    assert expected.items() <= changed[0].items()
    assert (changed[-1]["first_error_code"], changed[-1]["first_correct"]) == ("context_length_exceeded", "")
    assert "there is no job" in cli("compare", first, "batch_0", status=2).stderr


def test_a_gold_counts_as_the_choice_that_it_names_and_a_row_without_one_is_left_out(jobs):
    rows = questions(3, choices=[" 1", " 0"], gold="1")
    reordered = questions(3, choices=[" 0", " 1"], gold=1)
    rows[2]["gold"] = None
    found = jobs.compare(jobs.answered(rows, [0, 0, 0]), jobs.answered(reordered, [1, 0, 0]))
    assert (found.first.value, found.second.value, found.unmeasured, found.significant) == (1, 0.5, 1, False)
    assert "may be chance" in comparison_summary(found)
    assert "1 without a gold" in comparison_summary(found)


def test_labels_are_compared_with_generated_answers_by_their_gold(jobs):
    rows = [{"review": f"text {n}", "mood": mood} for n, mood in enumerate(["sad", "glad", "glad"])]
    asked = {"template": "{review}", "question": "Mood?", "labels": ["sad", "glad"]}
    labelled = jobs.answered(rows, [0, 0, 0], gold_column="mood", **asked)
    generated = jobs.answered(
        rows, ["sad", "glad", "?"], template="Mood of {review}", gold_column="mood", match="exact"
    )
    found = jobs.compare(labelled, generated)
    assert (found.metric, found.first.value, found.second.value) == ("accuracy", 1 / 3, 2 / 3)
    found = jobs.compare(labelled, jobs.answered(rows, [0, 1, 0], **asked))
    assert (found.metric, found.agreement) == ("agreement", pytest.approx(2 / 3))


def test_scored_texts_are_compared_by_logprob(jobs):
    rows, before, after = [{"text": text} for text in "abcd"], [-4.0, -6.0, -3.0, -9.0], [-3.0, -4.5, -3.0, -6.0]
    first, second = jobs.answered(rows, before), jobs.answered(rows, after)
    found, expected = jobs.compare(first, second), stats.ttest_rel(after, before)
    assert (found.first.value, found.first.perplexity, found.changed) == (-5.5, pytest.approx(np.exp(22 / 8)), 3)
    assert (found.p_value, *found.interval) == pytest.approx((expected.pvalue, *expected.confidence_interval()))
    assert "paired t test" in comparison_summary(found)
    rounded = jobs.compare(first, jobs.answered(rows, [value + 2**-20 for value in before]))
    assert (rounded.significant, rounded.changed) == (False, 0)
    alone = jobs.compare(jobs.answered(rows[:1], before), jobs.answered(rows[:1], after))
    assert (alone.difference, alone.interval, alone.p_value) == (1, None, None)
    assert "may be chance" in comparison_summary(alone)


def test_embeddings_of_one_width_are_compared_by_cosine(jobs):
    rows, (a, b, c) = [{"text": "a"}, {"text": "b"}], map(vector_of, "abc")
    first = jobs.answered(rows, [a, b], 4)
    found = jobs.compare(first, jobs.answered(rows, [a * 2, c], 4))
    assert (found.agreement, found.changed) == (pytest.approx(1 - spatial.distance.cosine(b, c) / 2), 1)
    with pytest.raises(UsageError, match="width 4 in the first job, and 1 of width 2"):
        jobs.compare(first, jobs.answered(rows, [a[:2], b[:2]], 2))


def test_with_no_gold_it_gives_agreement_and_a_carried_correct_is_only_data(jobs):
    rows = prompts("a", "b", correct=[True, False], first_answer=[1, 2])
    first, second = jobs.answered(rows, ["x", "y"]), jobs.answered(rows, ["x", "z"])
    found = jobs.compare(first, second, "changed.parquet")
    assert (found.agreement, found.difference, found.interval, found.p_value) == (0.5, None, None, None)
    (change,) = pq.read_table(jobs.folder / "changed.parquet").to_pylist()
    assert {"row": 1, "first_answer": "y", "second_answer": "z", "input_first_answer": 2}.items() <= change.items()
    jobs.compare(first, first, "changed.parquet")
    unchanged = pq.read_table(jobs.folder / "changed.parquet")
    assert (unchanged.num_rows, "second_answer" in unchanged.column_names) == (0, True)


@pytest.mark.parametrize(
    ("one", "other", "second_rows", "by_place"),
    [
        (prompts(*"abc", id=[1, 1, 2]), prompts(*"cab", id=[2, 1, 1]), [1, 2, 0], 2),
        (prompts(*"abc", id=[None, 1, None]), prompts(*"bac", id=[1, None, None]), [1, 0, 2], 2),
        (prompts(*"abc", id=[1, 2, 3]), prompts(*"abc"), [0, 1, 2], 3),
        (prompts(*"abc", page=[1, 2, 3]), prompts("a?", "b?", "c?", page=[1, 2, 3]), [0, 1, 2], 3),
    ],
)
def test_rows_with_no_id_of_their_own_are_paired_by_place(jobs, one, other, second_rows, by_place):
    first, second = jobs.answered(one, "xxx"), jobs.answered(other, "yyy")
    assert [change["second_row"] for change in jobs.changes(first, second)] == second_rows
    assert jobs.compare(first, second).paired_by_place == by_place


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        (prompts(*"ab"), prompts(*"abc"), "different rows: the first has 2 and the second 3"),
        (prompts(*"ab", id=[1, 2]), prompts(*"ab", id=[1, 3]), 'lacks 1 of the first\'s 2, such as row 1 (id "2")'),
        (prompts("a", id=[1]), prompts(*"ab", id=[1, 1]), "the first lacks 1 of the second's 2"),
        (prompts(*"ab"), prompts(*"ba"), "the second's row 0 is the first's row 1"),
        (prompts(*"ab", id=[1, 1]), prompts(*"ba", id=[1, 1]), "the second's row 0 is the first's row 1"),
        (prompts("a", page=[1]), prompts("b", page=[2]), '"page" is 1 in the first and 2 in the second'),
        (questions(1), questions(1, gold=0), 'has the gold "1" in the first and "0" in the second'),
        (prompts("a"), questions(1), "different kinds: in row 0, the first has completions and the second choices"),
    ],
)
def test_jobs_that_do_not_match_are_refused(jobs, one, other, message):
    first, second = (jobs.answered(rows, "xxx" if "prompt" in rows[0] else [0]) for rows in (one, other))
    with pytest.raises(UsageError) as refusal:
        jobs.compare(first, second, "changed.csv")
    assert message in str(refusal.value)
    assert not (jobs.folder / "changed.csv").exists()


def test_there_must_be_answers_to_compare_and_the_input_is_not_overwritten(jobs):
    rows = prompts(*"ab")
    first = jobs.answered(rows, ["x", None])
    with pytest.raises(OvbatchError, match="no row succeeded in both"):
        jobs.compare(first, jobs.answered(rows, [None, "x"]))
    with pytest.raises(OvbatchError, match="in_progress, and must be completed"):
        jobs.compare(first, jobs.submit(rows).id)
    with pytest.raises(UsageError, match="may be the job's input"):
        jobs.compare(first, first, "rows.jsonl")
