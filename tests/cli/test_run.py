"""`ovbatch run` and the job commands on one machine, with no server."""

import json
import math
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pyarrow.parquet as pq
import pytest
from openai.types import Batch

from tests.cluster.cluster import score_rows
from tests.support.command_line import PROGRAM, parse_jsonl, wait_until
from tests.support.tiny_models import tiny_llama

INTERRUPTED_ROWS = 3000


def openai_row(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"prompt": "a", "max_tokens": 2, **body}}


def test_each_bad_row_fails_alone_with_its_line_and_its_own_code(cli, tiny_model):
    lines = [
        json.dumps(openai_row("first", model=tiny_model)),
        '"only text"',
        '{"custom_id": "cut',
        "",
        *map(json.dumps, [openai_row("long", prompt="x" * 200), openai_row("url", "/v1/audio/speech")]),
        *map(json.dumps, [openai_row("stream", stream=True), openai_row("id", prompt=[10**9]), openai_row("first")]),
        *map(json.dumps, [openai_row("other", model="another"), openai_row("half", prompt="\ud83d")]),
        json.dumps(openai_row("last\0", prompt="nul\0 and \u2028")),
    ]
    (cli.folder / "rows.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    done = cli("run", "rows.jsonl", status=3)
    first, *bad, last = parse_jsonl(done.stdout)
    assert (first["error"], last["error"], last["custom_id"]) == (None, None, "last\0")
    assert [(line["error"]["code"], line["error"]["message"].partition(":")[0]) for line in bad] == [
        ("invalid_row", "line 2"),
        ("invalid_json", "line 3"),
        ("context_length_exceeded", "line 5"),
        ("unknown_url", "line 6"),
        ("unsupported_field", "line 7"),
        ("invalid_token", "line 8"),
        ("duplicate_custom_id", "line 9"),
        ("model_mismatch", "line 10"),
        ("invalid_text", "line 11"),
    ]
    assert "2 of 11 succeeded, 9 failed" in done.stderr
    assert "1 invalid_token" in done.stderr


@pytest.mark.quick
def test_a_finished_job_can_be_listed_read_again_and_deleted(cli, tiny_model):
    rows = [{"context": "a b c", "choices": [" d", " eeeeee"], "gold": gold} for gold in (0, 0, 1)]
    done = cli("run", cli.write([*rows, {"text": "ab"}, {"text": "cdef"}]), "-m", tiny_model, "-o", "out/all.parquet")
    assert done.stdout == ""
    (listed,) = cli.jobs()
    status = cli.status(listed["id"])
    assert Batch.model_validate(status).request_counts.completed == 5
    results = parse_jsonl(cli("results", listed["id"]).stdout)
    assert pq.read_table(cli.folder / "out/all.parquet")["best"].to_pylist() == [0, 0, 0, None, None]
    assert status["accuracy"] == pytest.approx({"value": 2 / 3, "standard_error": 1 / 3})
    by_character = results[0]["choice_logprobs"][0] / 1 > results[0]["choice_logprobs"][1] / 6
    assert status["normalized_accuracy"]["value"] == pytest.approx(2 / 3 if by_character else 1 / 3)
    assert status["perplexity"] == pytest.approx(math.exp(-(results[3]["logprob"] + results[4]["logprob"]) / 6))
    # The context once; " eeeeee" but for its last token, which covers " d" too; "a" and "cde". The texts'
    # start token is in the cache already, from the step that the engine takes as it loads.
    assert (status["computed_tokens"], status["computed_tokens_is_estimate"]) == (5 + 6 + 1 + 3, False)
    assert "0.6667 ± 0.3333" in done.stderr
    assert "prefix sharing saved" in cli("status", listed["id"]).stdout
    assert listed["id"] in cli("list").stdout
    cli("delete", listed["id"])
    assert "ovbatch list" in cli("status", listed["id"], status=2).stderr


def test_retry_mends_failed_rows_with_new_options_and_leaves_the_others(cli, tiny_model):
    rows = [{"prompt": "a", "max_tokens": limit, "ignore_eos": True} for limit in (2, 500)]
    assert [result["completion_tokens"] for result in cli.run(rows, tiny_model, status=3)] == [2, 0]
    job = cli.jobs()[0]["id"]
    cli("retry", job, "--max-tokens", 7)
    assert [result["completion_tokens"] for result in parse_jsonl(cli("results", job).stdout)] == [2, 7]


def interrupt_halfway(cli, model, number):
    """Returns the command's arguments and process, and the job as it stood afterwards."""
    arguments = ("run", cli.write(score_rows(INTERRUPTED_ROWS)), "--model", model, "-o", "out.jsonl")
    process = cli.start(*arguments)
    with cli.backend() as backend:
        wait_until(lambda: any(job.counts.finished for job in backend.jobs.newest()), "a first commit")
        (engine,) = psutil.Process(process.pid).children()
        os.killpg(process.pid, number)
        process.wait()
        with suppress(psutil.NoSuchProcess):
            wait_until(lambda: engine.status() == psutil.STATUS_ZOMBIE, "the engine to end")
        (job,) = backend.jobs.newest()
    assert 0 < job.counts.finished < job.total
    assert not (cli.folder / "out.jsonl").exists()
    return arguments, process, job


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_the_same_command_resumes_and_gives_every_row_once(cli, tiny_model, number):
    # So long that only the file lock can be what frees the dead run's shards.
    cli.environment["OVBATCH_LEASE_SECONDS"] = "100000"
    arguments, process, job = interrupt_halfway(cli, tiny_model, number)
    if number == signal.SIGINT:
        assert process.returncode == 130
        assert "run the same command to resume" in process.log.read_text()
    with cli.backend() as backend:
        recorded = backend.shards.result_names(job.id, 0)
        assert f"Resuming {job.id}" in (told := cli(*arguments, "--priority", 3).stderr)
        assert "keeps its priority, 0" in told
        assert set(recorded) < set(backend.shards.result_names(job.id, 0))
        assert [each.counts.succeeded for each in backend.jobs.newest()] == [INTERRUPTED_ROWS]
    results = parse_jsonl((cli.folder / "out.jsonl").read_text())
    assert [result["custom_id"] for result in results] == [str(number) for number in range(INTERRUPTED_ROWS)]


def test_a_run_that_is_killed_before_it_has_a_job_leaves_no_engine_and_no_traceback(cli):
    os.mkfifo(cli.folder / "rows.jsonl")
    process = cli.start("run", "rows.jsonl", "--model", "any")
    (engine,) = wait_until(psutil.Process(process.pid).children, "the engine's head start")
    process.kill()
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: engine.status() == psutil.STATUS_ZOMBIE, "the engine to end")
    assert process.log.read_text() == ""


def test_a_checkpoint_overwritten_in_between_is_not_mixed_into_the_job(cli, tmp_path):
    cli.environment["OVBATCH_MODEL_CACHE"] = str(tmp_path / "cache")
    arguments, _, job = interrupt_halfway(cli, tiny_llama(tmp_path / "model"), signal.SIGINT)
    tiny_llama(tmp_path / "model", seed=1)
    assert "has changed" in cli(*arguments).stderr
    new, old = cli.jobs()
    assert (old["id"], old["request_counts"]["completed"]) == (job.id, job.counts.succeeded)
    assert new["fingerprint"] != old["fingerprint"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.jsonl", "-m", "any"], "absent.jsonl"),
        (["rows.jsonl"], "--model"),
        (["rows.jsonl", "-m", "./absent"], "absent"),
        (["rows.jsonl", "-m", "any", "--temperature", "9"], "temperature"),
        (["rows.jsonl", "-m", "any", "-o", "rows.jsonl"], "input"),
        (["rows.jsonl", "-m", "any", "--json-schema", "absent.json"], "absent.json"),
    ],
)
def test_wrong_usage_is_one_line_and_leaves_no_job(cli, arguments, words):
    cli.write([{"prompt": "a"}])
    refused = cli("run", *arguments, status=2)
    assert words in refused.stderr
    assert len(refused.stderr.splitlines()) == 1
    with cli.backend() as backend:
        assert backend.jobs.newest() == []


def test_a_terminal_gets_a_bar_and_a_users_module_shadows_nothing(cli, tiny_model):
    (cli.folder / "tokenizers.py").write_text("raise SystemExit('shadowed')")
    screen, terminal = pty.openpty()
    command = [PROGRAM, "run", cli.write(score_rows(1500)), "-m", tiny_model, "-o", "out.jsonl"]
    environment = os.environ | cli.environment | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stderr=terminal, cwd=cli.folder, env=environment) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as stream:
            while chunk := stream.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("━", "of 1,500 rows", "tokens/s", "left"))


def test_help_imports_nothing_heavy():
    listing = subprocess.run([sys.executable, "-X", "importtime", PROGRAM, "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in listing.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "openvino", "pyarrow", "pydantic", "sqlalchemy", "transformers"}


@pytest.mark.parametrize("command", ["run", "submit", "check", "sync"])
def test_help_has_examples_first_and_each_flag_once_within_80_columns(cli, command):
    cli.environment["COLUMNS"] = "80"
    shown = cli(command, "--help").stdout
    assert max(map(len, shown.splitlines())) <= 80
    assert f"ovbatch {command} " in shown.split("\n\n")[2]
    flags = re.findall(r"^  (?:-\w, )?(--[\w-]+)(?: \S+)?(?:  |$)", shown, re.MULTILINE)
    assert len(flags) == len(set(flags))
    assert {"--model", "--input-format", "--gold-as", "--help"} <= set(flags)
    if command == "run":
        assert re.search(r"\nOptions:\n  -h, --help .*\n\n", shown), "give the new flag a section in options/help.py"


def test_a_missing_model_that_the_rows_name_points_to_the_flag(cli):
    rows = cli.write([openai_row("a", model="./gone")])
    assert "The rows name this model; pass --model" in cli("run", rows, status=2).stderr
    assert "The rows name" not in cli("run", rows, "--model", "./gone", status=2).stderr


def test_a_run_opens_no_connection(cli, tiny_model, tmp_path):
    """Telemetry would go out through Python's sockets, in the command or in its engine process."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def watch(event, arguments):\n"
        "    if event in ('socket.connect', 'socket.getaddrinfo'):\n"
        "        open('connections', 'a').write(repr(arguments))\n"
        "        raise OSError('watched')\n"
        "sys.addaudithook(watch)\n"
        "open('watched', 'a').write('x')\n"
    )
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    cli.environment |= {"PYTHONPATH": path, "OVBATCH_MODEL_CACHE": str(tmp_path / "cache"), "CI": ""}
    cli.installed("run", cli.write([{"prompt": "a", "max_tokens": 1}, {"text": "a"}]), "--model", tiny_model)
    assert len((tmp_path / "watched").read_text()) >= 2
    assert not (tmp_path / "connections").exists()
