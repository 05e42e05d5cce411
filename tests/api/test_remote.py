import datetime
import subprocess
import sys

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ovbatch
from ovbatch.connections import connect
from ovbatch.connections.submission import Submission
from ovbatch_core.settings import Settings
from tests.support.command_line import parse_jsonl
from tests.support.real_models import MINILM


@pytest.fixture
def remote_cli(cli, server):
    cli.environment["OVBATCH_URL"] = server.url
    yield cli
    assert not (cli.folder / "home").exists(), "it needs no database of its own"


def test_the_job_commands_work_through_the_server(remote_cli, server):
    (remote_cli.folder / "rows.csv").write_text('text,page\n"two\nlines",1\n,2\nlast,3\n')
    uploads = server.sdk.files.list(purpose="batch").data
    done = remote_cli("run", "rows.csv", "--model", MINILM, "--dimensions", 4, status=3)
    rows = parse_jsonl(done.stdout)
    assert [row["embedding"] and len(row["embedding"]) for row in rows] == [4, None, 4]
    assert rows[1]["error_message"].startswith("line 4:")
    assert rows[1]["error_message"] in done.stderr
    assert server.sdk.files.list(purpose="batch").data == uploads

    job = remote_cli.jobs()[0]
    assert (job["input_name"], job["status"]) == ("rows.csv", "completed")
    remote_cli("results", job["id"], "-o", "out.parquet", status=3)
    assert pq.read_table(remote_cli.folder / "out.parquet")["row"].to_pylist() == [0, 1, 2]
    remote_cli("delete", job["id"])
    assert "there is no job" in remote_cli("status", job["id"], status=2).stderr


def test_jobs_are_compared_through_the_server(remote_cli, server):
    with ovbatch.Client(server.url) as client:
        first, second = (
            client.wait(client.submit([{"text": "A cat"}, {"text": text}], model=MINILM)) for text in ("A dog", "Tax")
        )
        found = client.compare(first, second)
        one, other = (client.results(job)["embedding"][1].as_py() for job in (first, second))
    cosine = sum(a * b for a, b in zip(one, other, strict=True))
    assert found.agreement == pytest.approx((1 + cosine) / 2, abs=1e-4)
    remote_cli("compare", first.id, second.id, "-o", "changed.parquet")
    assert pq.read_table(remote_cli.folder / "changed.parquet")["text"].to_pylist() == ["A dog"]


def test_a_run_resumes_through_the_server_until_its_results_are_delivered(cli, server):
    submission = Submission(cli.write([{"text": "again"}]), model=MINILM)
    with connect(Settings(url=f"{server.url}/v1/")) as jobs:
        first = jobs.submit_or_resume(submission)
        assert jobs.submit_or_resume(submission).id == first.id
        jobs.mark_delivered(first.id)
        assert jobs.submit_or_resume(submission).id != first.id


def test_the_client_gives_the_same_table_embedded_and_remote(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OVBATCH_HOME", str(tmp_path))
    rows = pa.table({"text": ["A cat", "A dog"], "day": [datetime.date(2020, 1, 2), None]})
    tables = []
    for url in (None, server.url):
        with ovbatch.Client(url) as client:
            tables.append(client.results(client.wait(client.submit(rows, model=MINILM, dimensions=8))))
    embedded, remote = tables
    assert embedded.drop_columns("embedding") == remote.drop_columns("embedding")
    assert remote["day"] == rows["day"]
    assert remote["embedding"][1].as_py() == pytest.approx(embedded["embedding"][1].as_py(), abs=1e-5)


def test_the_client_waits_cancels_and_retries(guarded):
    with ovbatch.Client(guarded.url, api_key="open-sesame") as client:
        job = client.submit(({"prompt": word} for word in ("a", "b")), model="stalled", max_tokens=1)
        with pytest.raises(TimeoutError):
            client.wait(job, timeout=0)
        with pytest.raises(ovbatch.OvbatchError, match="partial=True"):
            client.results(job)
        assert client.wait(client.cancel(job)).status == "cancelled"
        assert client.results(job, partial=True).num_rows == 0
        with pytest.raises(ovbatch.OvbatchError, match='"max_tokens" is null'):
            client.retry(job, max_tokens=None)
        assert client.retry(job.id).status == "in_progress"


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"prompt": "a"}, {"prompt": 5}], {"strict": True}, "line 2"),
        ([{"prompt": "a"}], {"model": "other"}, "the served models are stalled"),
        ([{"prompt": "a"}], {"precision": "int4"}, "at the precision int4"),
        ([{"prompt": "a"}], {"max_token": 1}, "no option 'max_token'"),
        ([{"prompt": "a"}], {"max_tokens": None}, '"max_tokens" is null'),
        ([{"text": "a"}], {"dimensions": "64"}, '"dimensions" is "64"'),
        ([{"prompt": "a"}], {"truncate": "middle"}, '"truncate" is "middle"'),
        ([{"prompt": "a"}], {"precision": "fp16"}, "is not one of exact"),
        ([{"prompt": "a"}], {"priority": 5000}, "is not from -1000 to 1000"),
        ([{"prompt": object()}], {}, "row 0 is not a dict of JSON values"),
        ([], {}, "has no rows"),
    ],
)
def test_a_refused_submission_leaves_no_job(guarded, rows, options, message):
    jobs = guarded.count("jobs")
    with (
        ovbatch.Client(guarded.url, api_key="open-sesame") as client,
        pytest.raises(ovbatch.OvbatchError, match=message),
    ):
        client.submit(rows, **{"model": "stalled", **options})
    assert guarded.count("jobs") == jobs


def test_the_operators_commands_do_not_take_a_local_database_for_the_servers(remote_cli):
    assert "needs the database itself" in remote_cli("gc", "--older-than", 0, status=2).stderr
    assert "the one in OVBATCH_URL answers" in remote_cli("doctor").stdout


def test_a_wrong_key_is_named_and_not_shown(cli, guarded):
    cli.environment["OVBATCH_URL"] = guarded.url.replace("//", "//me:hunter2@")
    stderr = cli("list", status=2).stderr
    assert "set OVBATCH_API_KEY" in stderr
    assert "hunter2" not in stderr


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, ovbatch; print(sorted({'pyarrow', 'pydantic', 'sqlalchemy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_an_estimate_and_the_results_that_end_a_run_come_through_the_server(remote_cli):
    rows, jobs = remote_cli.write([{"body": "first"}, {"body": "second"}]), remote_cli.jobs()
    command = ("run", rows, "--text-column", "body", "--model", MINILM, "--dimensions", 2)
    estimate = remote_cli(*command, "--estimate").stdout
    assert "about 6 in, 0 out" in estimate
    assert [job["id"] for job in remote_cli.jobs()] == [job["id"] for job in jobs]
    done = remote_cli(*command)
    shown = "second  [{:.3f}, {:.3f}]".format(*parse_jsonl(done.stdout)[1]["embedding"])
    assert shown in estimate
    assert shown in done.stderr


def test_an_estimate_of_graded_choices_comes_through_the_server(remote_cli):
    (remote_cli.folder / "rows.csv").write_text('q,options,key\nThe sky is,"[""blue"", ""xqz""]",A\n')
    flags = ("--template", "{q}", "--choices-column", "options", "--gold-column", "key", "--model", "gpt2")
    last_line = remote_cli("run", "rows.csv", *flags, "--estimate").stdout.splitlines()[-1]
    assert last_line.split() == ["The", "sky", "is", "|", "[blue,", "xqz]", "0", "blue", "True"]


@pytest.mark.parametrize(("name", "value"), [("all_proxy", "socks://127.0.0.1:1"), ("SSL_CERT_FILE", "missing.pem")])
def test_a_setting_that_httpx_cannot_use_is_named(monkeypatch, name, value):
    for exempting in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(exempting, raising=False)
    monkeypatch.setenv(name, value)
    with pytest.raises(ovbatch.OvbatchError, match=name.upper()), connect(Settings(url="http://127.0.0.1:1")):
        pass


def test_a_port_that_would_wrap_around_is_refused():
    with pytest.raises(ovbatch.OvbatchError, match="is no URL"), connect(Settings(url="http://127.0.0.1:80000")):
        pass


@pytest.mark.parametrize(("size", "ending"), [(10, "close"), (300_000, "keep-alive")])
def test_a_client_that_offers_http_2_keeps_its_body(guarded, size, ending):
    """Java's HttpClient and `curl --http2` do."""
    headers = {"authorization": "Bearer open-sesame", "connection": f"Upgrade, {ending}", "upgrade": "h2c"}
    with httpx.Client(base_url=guarded.url, headers=headers) as client:
        file = (
            client.post("/v1/files", data={"purpose": "batch"}, files={"file": b"x" * size}).raise_for_status().json()
        )
        assert client.get(f"/v1/files/{file['id']}/content").content == b"x" * size
        client.delete(f"/v1/files/{file['id']}").raise_for_status()
