"""Labels through the command: their flags, their columns and their calibration."""

import json
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest

from ovbatch_core.errors import UsageError
from ovbatch_core.protocol.arguments import parse_arguments
from tests.support.command_line import parse_jsonl, wait_until

ASKED = ("--question", "Which?", "--labels", "a, b,cc")


def matrix(results):
    return np.array([list(result["probabilities"].values()) for result in results])


def test_each_question_gets_typed_columns_and_a_carried_one_steps_aside(cli, tiny_model):
    questions = [
        {"instructions": "Which?", "choices": ["a", "b"]},
        {"name": "good", "instructions": "Is it good?"},
        {"name": "stars", "instructions": "How good?", "levels": [1, 3, 5]},
    ]
    (cli.folder / "questions.json").write_text(json.dumps(questions))
    (cli.folder / "rows.csv").write_text("body,label\none,mine\n,empty\n")
    flags = ("--text-column", "body", "--questions", "questions.json", "-o", "out.parquet")
    cli("run", "rows.csv", "-m", tiny_model, *flags, status=3)
    answered, failed = pq.read_table(cli.folder / "out.parquet").to_pylist()
    assert (answered["input_label"], list(answered["good_probabilities"])) == ("mine", ["yes", "no"])
    assert answered["probabilities"][answered["label"]] == answered["confidence"] >= 0.5
    expected = sum(int(stars) * chance for stars, chance in answered["stars_probabilities"].items())
    assert answered["stars_score"] == pytest.approx(expected)
    assert (failed["label"], failed["stars_score"], failed["error_code"]) == (None, None, "empty_input")


def test_check_shows_the_prompt(cli, tiny_model):
    report = cli("check", cli.write([{"text": "one"}]), "-m", tiny_model, *ASKED, "--label", "d, e=rare").stdout
    assert [line.split(None, 1)[-1] if "prompt" in line else line.strip() for line in report.splitlines()[3:12]] == [
        *('"one"', "", "a", "b", "cc", "d, e: rare", "", "Which?", "Answer: ___")
    ]


def test_calibration_divides_by_each_labels_mean_probability_and_computes_nothing_twice(cli, tiny_model):
    rows = [{"text": f"text {number}"} for number in range(20)]
    raw, calibrated = (matrix(cli.run(rows, tiny_model, *ASKED, *flag)) for flag in ((), ("--calibrate",)))
    expected = raw / np.vstack([raw, [1 / 3] * 3]).mean(axis=0)
    assert calibrated == pytest.approx(expected / expected.sum(axis=1, keepdims=True), abs=1e-5)
    with_it, without = cli.jobs()
    assert with_it["computed_tokens"] == without["computed_tokens"]


def test_a_restart_changes_no_calibrated_answer(cli, tiny_model):
    rows = [{"text": f"{number} " * 15} for number in range(1500)]
    undisturbed = cli.run(rows, tiny_model, *ASKED, "--calibrate")
    command = ("run", "rows.jsonl", "-m", tiny_model, *ASKED, "--calibrate")
    with cli.backend() as backend:
        process = cli.start(*command)
        job = wait_until(lambda: len(jobs := backend.jobs.newest()) == 2 and jobs[0].counts.finished and jobs[0])
        process.send_signal(signal.SIGKILL)
        process.wait()
        resumed = cli(*command)
        assert f"Resuming {job.id}" in resumed.stderr
        assert backend.jobs.store_label_bias(job.id, [0, 0, 0]).options.label_bias == job.options.label_bias
    assert matrix(parse_jsonl(resumed.stdout)) == pytest.approx(matrix(undisturbed), abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": ["a", "b"]}, "--labels needs a --question"),
        ({"question": "Q?", "labels": ["a"]}, "2 to 255 labels"),
        ({"question": "Q?", "labels": ["a", "a "]}, 'has "a" 2 times'),
        ({"question": "Q?", "labels": ["a", " "]}, r"labels\[1\]"),
        ({"question": "Q?", "kind": "embed"}, "does not go with --kind embed"),
        ({"question": "Q?", "questions": []}, "does not go with --question"),
        ({"calibrate": True}, "--calibrate needs a --question"),
        ({"questions": [{"instructions": "A?"}, {"instructions": "B?"}]}, r'questions\[1\].*another "name"'),
        ({"questions": [{"instructions": "A?", "name": "Row"}]}, 'the column "row"'),
        ({"questions": [{"instructions": "A?", "choises": ["a", "b"]}]}, r"questions\[0\].choises"),
    ],
)
def test_a_bad_question_is_refused_by_name(arguments, message):
    with pytest.raises(UsageError, match=message):
        parse_arguments(arguments)
