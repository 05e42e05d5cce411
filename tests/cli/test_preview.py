"""`run --estimate`, `results --follow`, and the results that end a run."""

import fcntl
import os
import pty
import signal
import struct
import subprocess
import termios
from contextlib import suppress

import pytest
from rich.cells import cell_len

from ovbatch.connections import connect
from ovbatch.connections.base import JobProgress
from ovbatch.connections.submission import Submission
from ovbatch.estimate import estimate_job
from ovbatch.terminal import progress
from ovbatch.terminal.preview import example_table
from ovbatch_core.jobs.service import JobService
from ovbatch_core.settings import Settings
from tests.api.serving import Server
from tests.support.command_line import PROGRAM, parse_jsonl, wait_until
from tests.support.job_fixture import answer
from tests.support.made_up_results import finish


def test_an_estimate_allows_for_the_prefixes_that_its_sample_does_not_share(cli, tiny_model, monkeypatch):
    monkeypatch.setattr("ovbatch.estimate._SAMPLES", {8: 1e9, 32: 0})
    rows = [
        {"context": f"{number % 100:02} " + "word " * 15, "choices": [f" {number:03}" * 6]} for number in range(1000)
    ]
    submission = Submission(cli.write(rows + [{"context": "a", "choices": []}] * 250), model=tiny_model)
    with connect(Settings(home=cli.folder / "home")) as jobs:
        estimate = estimate_job(jobs, submission)
        assert jobs.newest(None) == []
    cli("run", submission.path, "-m", tiny_model, "-o", "out.jsonl", status=3)
    (real,) = cli.jobs()
    assert (estimate.rows, estimate.sampled_rows, estimate.failure_share) == (1250, 40, 0.2)
    assert estimate.input_tokens == pytest.approx(real["usage"]["input_tokens"], abs=1)
    assert real["computed_tokens"] < estimate.input_tokens / 3
    assert estimate.computed_tokens == pytest.approx(real["computed_tokens"], rel=0.25)
    assert estimate.output_bytes == pytest.approx((cli.folder / "out.jsonl").stat().st_size, rel=0.2)


def test_an_estimate_takes_the_flags_of_a_run_and_leaves_nothing(cli, tiny_model):
    (cli.folder / "rows.csv").write_text("title,prompt\nfirst,x\n" + "long" * 99 + ",y\n,z\nlast,w\n")
    flags = ("--template", "Say {title}", "--max-tokens", 2, "-m", tiny_model, "-o", "out.parquet", "--estimate")
    done = cli("run", "rows.csv", *flags)
    assert "about 50.0%: 1 empty_input in the input, 1 context_length_exceeded in the sample" in done.stdout
    assert all(part in done.stdout for part in ("Say first", "Say last", "of parquet"))
    assert done.stderr.count("line 4") == 1
    assert (cli.jobs(), list(cli.folder.glob("*.parquet")), list(cli.folder.glob("home/**/*.parquet"))) == ([], [], [])
    assert "is refused" in cli("run", "rows.csv", *flags, "--strict", status=2).stderr


def test_an_estimate_takes_the_same_column_for_the_input_as_the_run(cli, tiny_model):
    (cli.folder / "rows.csv").write_bytes("Body,Prompt\ncafé,other\n".encode("cp1252"))
    flags = ("--text-column", "Body", "--kind", "score", "--encoding", "cp1252", "-m", tiny_model)
    shown = cli("run", "rows.csv", *flags, "--estimate").stdout.splitlines()[-2:]
    assert shown == cli("run", "rows.csv", *flags).stderr.splitlines()[-2:]


def submit(service, path):
    submission = Submission(path, model="model")
    with submission.open() as source:
        return service.submit(submission.new_job(), source.records())


def test_following_gives_each_row_once_through_a_server_that_restarts(cli):
    rows = [{"prompt": f"row {number}" if number % 1000 else None} for number in range(8300)]
    with cli.backend() as backend:
        job = submit(JobService(backend), cli.write(rows))
        output = cli.folder / "followed.jsonl"

        def interrupt_at(last):
            def answer_until(row):
                if row.number == last:
                    raise InterruptedError
                return answer(row)

            with pytest.raises(InterruptedError):
                finish(backend, job, answer_until)

        with Server(cli) as server:
            follower = cli.start("--url", server.url, "results", job.id, "--follow", "-o", output)
            interrupt_at(2500)  # its shard stays leased, so later shards and the next window end first
            wait_until(
                lambda: output.exists() and output.read_bytes().count(b"\n") == backend.jobs.get(job.id).counts.finished
            )
        wait_until(lambda: "cannot use the server" in follower.log.read_text())
        finish(backend, job, answer)
        with Server(cli, "--port", server.url.rpartition(":")[2]):
            wait_until(lambda: '"row 8299"' in output.read_text())
            backend.shards.release_all("made-up")
            finish(backend, job, answer)
            assert follower.wait(90) == 3
    followed = sorted(parse_jsonl(output.read_text()), key=lambda row: row["row"])
    assert followed == parse_jsonl(cli("results", job.id, status=3).stdout)


def test_following_skips_the_failures_that_a_retry_replaced(cli, tiny_model):
    rows = [{"prompt": "a"}, {"prompt": "b", "max_tokens": 10_000}]
    cli.run(rows, tiny_model, "--max-tokens", 2, status=3)
    job = cli.jobs()[0]["id"]
    cli("retry", job, "--max-tokens", 2)
    assert cli("results", job, "--follow").stdout == cli("results", job).stdout


def test_following_ends_with_a_cancel_an_interrupt_or_a_closed_pipe(cli):
    with cli.backend() as backend:
        job = submit(JobService(backend), cli.write([{"prompt": "a"}, {"prompt": None}]))
    follower = cli.start("results", job.id, "--follow")
    wait_until(lambda: "The job waits" in follower.log.read_text())
    follower.send_signal(signal.SIGINT)
    assert (follower.wait(90), len(follower.log.read_text().strip().splitlines())) == (130, 1)
    cli("cancel", job.id)
    done = cli("results", job.id, "--follow", status=1)
    assert [row["row"] for row in parse_jsonl(done.stdout)] == [1]
    assert "is cancelled" in done.stderr
    assert "name a local .jsonl" in cli("results", job.id, "--follow", "-o", "out.csv", status=2).stderr

    reader, writer = os.pipe()
    os.close(reader)
    command, environment = [PROGRAM, "results", job.id, "--follow"], os.environ | cli.environment
    assert subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment).stderr == b""
    os.close(writer)


@pytest.mark.parametrize("flags", [(), ("-o", "out.jsonl")])
def test_a_run_ends_with_results_unless_they_went_to_the_terminal(cli, tiny_model, flags):
    rows = [{"context": "\x1b]0;title\x07 " + "wide " * 12, "choices": [" a", " b"]}]
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 50, 0, 0))
    command, shown = [PROGRAM, "run", cli.write(rows), "-m", tiny_model, *flags], b""
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, cwd=cli.folder, env=os.environ | cli.environment):
        os.close(terminal)
        with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as stream:
            while chunk := stream.read(4096):
                shown += chunk
    assert b"1 of 1 succeeded" in shown
    assert b"\x1b]" not in shown
    assert (b"\\x1b]0;title\\x07 wide" in shown) == bool(flags)
    assert not flags or len(shown.decode().splitlines()[-1]) <= 50


@pytest.mark.parametrize("width", [20, 60, 200])
def test_examples_fit_the_width_and_show_where_inputs_differ(width):
    examples = [
        {"input": "Follow these instructions. " * 9 + text, "completion": "語\n\x9b\u202e[red]" * 40, "best": "1"}
        for text in ("one", "two")
    ]
    lines = example_table(examples, width).split("\n")
    assert [line.split()[0] for line in lines] == ["input", "…one", "…two"]
    assert all(line.isprintable() and cell_len(line) <= width for line in lines)


def test_a_plain_progress_line_waits_for_another_row(cli, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    with cli.backend() as backend:
        service = JobService(backend)
        batch = service.status(submit(service, cli.write([{"prompt": "a"}] * 3)).id)
    display = progress.Display(None)
    for rows in (0, 0, 1, 1, 1, 2):
        display.update(JobProgress(batch.model_copy(update={"waiting_reason": None}), rows))
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == ["0", "1", "2"]
