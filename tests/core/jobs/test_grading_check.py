"""Evaluation files from their columns to their results, with made-up answers."""

import pandas as pd
import pyarrow.parquet as pq
import pytest

from ovbatch_core.domain.results import Likelihood, Result
from ovbatch_core.errors import UsageError
from ovbatch_core.jobs.grading_check import MAX_GROUPS
from ovbatch_core.protocol.arguments import parse_arguments

CHOICES = {"template": "{question}", "choices_column": "options"}


def flags(**arguments):
    options, reading = parse_arguments(arguments)
    return {"options": dict(options), "reading": dict(reading)}


def second_of_two(row):
    return Result(row=row.number, likelihoods=(Likelihood(-2, False, 1), Likelihood(-1, False, 1)))


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("options", [["x", "y"], {"text": ["x", "y"], "label": ["A", "B"]}])
def test_a_published_file_is_graded_and_its_columns_are_carried(job_fixture, caplog, suffix, options):
    others = {"question": "q", "Options": options, "prompt": "p", "choices": "c"}
    frame, path = pd.DataFrame([others | {"correct": gold} for gold in ("B", "x", "?", None)]), job_fixture.folder
    frame.to_json(path / "a.jsonl", orient="records", lines=True)
    frame.to_csv(path / "a.csv", index=False)
    frame.to_parquet(path / "a.parquet")
    job = job_fixture.run(path / f"a.{suffix}", second_of_two, **flags(**CHOICES, gold_column="correct"))
    table = pq.read_table(job_fixture.export(job, "out.parquet")).to_pydict()
    assert (table["best_text"], table["correct"]) == (["y"] * 4, [True, False, None, None])
    carried = {name: values for name, values in table.items() if name.startswith(("input_", "ovbatch", "question"))}
    assert carried == {
        "question": ["q"] * 4,
        "input_prompt": ["p"] * 4,
        "input_choices": ["c"] * 4,
        "input_correct": ["B", "x", "?", None],
    }
    (warning,) = caplog.messages
    assert warning.endswith('"correct" names no choice, so the accuracy leaves out this row and any like it, 1 in all')


def test_with_no_grading_flag_a_column_named_correct_is_only_carried(job_fixture):
    (result,) = job_fixture.results(job_fixture.run([{"context": "a", "choices": [" b"], "gold": 0, "correct": "?"}]))
    assert (result["correct"], "best_text" in result) == ("?", False)


@pytest.mark.parametrize("column", ["id", "text", "stop", "Prompt"])
def test_the_gold_can_be_a_column_that_has_another_use(job_fixture, column):
    rows = [{"Prompt": "a", column: "a"}, {"Prompt": "b"} | ({} if column == "Prompt" else {column: "c"})]
    job = job_fixture.run(rows, **flags(gold_column=column.upper(), match="exact"))
    assert [result["correct"] for result in job_fixture.results(job)] == [True, column == "Prompt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (CHOICES | {"gold_column": "answr"}, '--gold-column names the column "answr", .* did you mean "answer"'),
        (CHOICES | {"gold_column": "answer", "group_by": "topic"}, '--group-by names the column "topic"'),
        (CHOICES | {"choices_column": "endings"}, '--choices-column names the column "endings"'),
        ({"choices_column": "options"}, "make it with --template"),
        (CHOICES | {"system": "Be brief"}, "does not go with --system"),
        (CHOICES | {"gold_column": "answer", "group_by": "number"}, f"line {MAX_GROUPS + 1}: --group-by takes up to"),
    ],
)
def test_a_file_that_does_not_suit_the_flags_leaves_no_job(job_fixture, arguments, message):
    rows = [{"question": "q", "options": ["x"], "answer": 0, "number": n} for n in range(MAX_GROUPS + 1)]
    with pytest.raises(UsageError, match=message):
        job_fixture.submit(rows, **flags(**arguments))
    assert job_fixture.backend.jobs.newest() == []
