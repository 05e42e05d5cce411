"""A job's metrics are those of its exported rows, whichever way the rows got their results."""

import math
from collections import Counter

import pytest

from tests.api.serving import Server
from tests.support.command_line import parse_jsonl
from tests.support.damage import flipped

ONE = 18  # the token that spells "1"


def test_counts_survive_duplicates_a_retry_a_lost_file_and_reuse(cli, tiny_model):
    only_one = {"max_tokens": 1, "logit_bias": {ONE: 100}}
    rows = [{"prompt": "ab"[n % 2], "key": n % 3 or None, "part": "xy"[n // 4]} | only_one for n in range(8)]
    rows[7] |= {"prompt": "c" * 50, "max_tokens": 1000}
    command = ["run", cli.write(rows), "-m", tiny_model, "--temperature=0"]
    command += ["--gold-column=key", "--match=number", "--group-by=part"]

    def graded(job_id):
        results = parse_jsonl(cli("results", job_id, "--wait").stdout)
        status = cli.status(job_id)
        assert [result["correct"] for result in results] == [None, True, False] * 2 + [None, True]
        assert (status["graded_rows"], status["ungraded_rows"]) == (5, {"no_gold": 3})
        assert status["accuracy"]["value"] == 3 / 5
        groups = {name: (group["rows"], group["accuracy"]["value"]) for name, group in status["groups"].items()}
        assert groups == {"x": (4, 1 / 2), "y": (4, 2 / 3)}
        return status

    assert "3 rows with no gold" in cli(*command, status=3).stderr
    (job,) = cli.jobs()
    assert job["graded_rows"] == 4
    cli("retry", job["id"], "--max-tokens=1")
    assert graded(job["id"])["repeated_rows"] == 5
    path = min((cli.folder / "home/storage/jobs" / job["id"]).glob("result-*"))
    path.write_bytes(flipped(path.read_bytes(), 100))
    cli("retry", job["id"])
    graded(job["id"])
    rows[7]["max_tokens"] = 1
    cli.write(rows)
    cli(*command, "--reuse", job["id"])
    assert graded(cli.jobs()[0]["id"])["reused_rows"] == 7


def test_calibrated_labels_are_counted_as_they_are_exported(cli, tiny_model):
    rows = [{"text": chr(97 + n) * (1 + n), "label": "AB"[n % 2], "part": [None, "x\0", 3][n % 3]} for n in range(12)]
    flags = ["--question=?", "--labels=a,b", "--calibrate", "--gold-column=label", "--group-by=part"]
    done = cli("run", cli.write(rows), "-m", tiny_model, *flags)
    results, (status,) = parse_jsonl(done.stdout), cli.jobs()
    assert list(status["groups"]) == ["", "3", "x\\0"]
    for metrics, own in ((status, results), (status["groups"][""], results[::3])):
        pairs = Counter((result["input_label"].lower(), result["label"]) for result in own)
        assert {(gold, label): n for gold, row in metrics["confusion"].items() for label, n in row.items()} == pairs
        assert Counter(metrics["label_counts"]["label"]) == Counter(result["label"] for result in own)
        assert metrics["accuracy"]["value"] == sum(result["correct"] for result in own) / len(own)
        assert metrics["normalized_accuracy"] is None
    assert all(status["label_counts"]["label"].values())
    assert all(part in done.stderr for part in ("95% interval", "macro F1", "gold \\ answer", "█", "(none)"))


def test_perplexity_by_group_through_a_server(cli, tiny_model):
    rows = [{"text": text, "part": part} for text, part in (("abc", "x"), ("defg", "y"), ("hi", "x"))]
    with Server(cli, f"--model=tiny={tiny_model}") as server:
        cli.environment["OVBATCH_URL"] = server.url
        first, _, last = parse_jsonl(cli("run", cli.write(rows), "-m", "tiny", "--group-by=part").stdout)
        (job,) = cli.jobs()
    mean = (first["logprob"] + last["logprob"]) / (first["scored_tokens"] + last["scored_tokens"])
    assert job["groups"]["x"]["perplexity"] == pytest.approx(math.exp(-mean))
