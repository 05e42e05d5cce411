"""Damaged files and storage that is out of reach, met by real workers and through the command."""

import pytest

from ovbatch.connections.submission import Submission
from ovbatch_core.db import tables
from tests.api.serving import Server
from tests.cluster.cluster import score_rows
from tests.support.command_line import parse_jsonl, wait_until
from tests.support.damage import flipped


def files_of(cli, job_id, pattern):
    return sorted((cli.folder / "home/storage/jobs" / job_id).glob(pattern))


def flip_a_bit(path):
    path.write_bytes(flipped(path.read_bytes(), 100))


def test_a_damaged_input_fails_its_job_and_others_go_on(lone_machine):
    cluster = lone_machine
    flawed, gone = (cluster.submit(score_rows(3), priority=9) for _ in range(2))
    healthy = cluster.submit(score_rows(3))
    (path,) = files_of(cluster.cli, flawed, "input-*")
    whole = path.read_bytes()
    flip_a_bit(path)
    files_of(cluster.cli, gone, "input-*")[0].unlink()
    cluster.start_worker()
    cluster.check_whole(healthy)
    for job_id, cause in ((flawed, "is damaged"), (gone, "is missing")):
        assert cluster.job(job_id).status == "failed"
        assert f"input-0.parquet {cause}" in cluster.job(job_id).error
    assert "submit the rows again" in cluster.cli("retry", flawed, status=1).stderr
    path.write_bytes(whole)
    cluster.service.retry(flawed)
    cluster.check_whole(flawed)


def test_a_job_that_one_worker_cannot_reach_waits_and_does_not_hold_up_the_others(cluster):
    elsewhere, healthy = cluster.submit(score_rows(3), priority=9), cluster.submit(score_rows(3))
    folder = cluster.cli.folder / "home/storage/jobs" / elsewhere
    moved = folder.rename(cluster.cli.folder / "unmounted")
    cluster.start_worker()
    cluster.check_whole(healthy)
    wait_until(lambda: "OVBATCH_STORAGE_URL" in (cluster.service.status(elsewhere).waiting_reason or ""))
    moved.rename(folder)
    cluster.check_whole(elsewhere)
    wait_until(lambda: not cluster.backend.workers.statuses()[0].registration.problem)


def test_lost_results_are_named_over_rest_and_mended_with_the_same_sums(cli, tiny_model):
    rows = [{"context": f"{n} " * 30, "choices": [" a", " bb"], "gold": n % 2} for n in (*range(450), 0)]
    with Server(cli, f"--model=tiny={tiny_model}") as server:
        cli.environment["OVBATCH_URL"] = server.url
        whole = cli.run(rows, "tiny")
        (before,) = cli.jobs()
        job_id, (path, *others) = before["id"], files_of(cli, before["id"], "result-*")
        flip_a_bit(path)

        refusal = cli("results", job_id, status=1)
        assert (refusal.stdout, path.name in refusal.stderr, f"retry {job_id}" in refusal.stderr) == ("", True, True)
        download = server.http.get(f"/v1/files/{before['output_file_id']}/content")
        assert (download.status_code, download.json()["error"]["code"]) == (409, "damaged")
        assert before["output_file_id"] in [file.id for file in server.sdk.files.list()]

        cli("retry", job_id)
        mended = parse_jsonl(cli("results", job_id, "--wait").stdout)
        for result, earlier in zip(mended, whole, strict=True):
            assert result["choice_logprobs"] == pytest.approx(earlier["choice_logprobs"], abs=1e-3)
        after = cli.status(job_id)
        for name in ("request_counts", "accuracy", "normalized_accuracy", "graded_rows", "repeated_rows"):
            assert after[name] == before[name]
        assert (after["graded_rows"], after["repeated_rows"]) == (451, 1)
        assert after["usage"]["total_tokens"] == before["usage"]["total_tokens"]
        assert after["computed_tokens"] <= before["computed_tokens"]
        assert others
        assert set(others) < set(files_of(cli, job_id, "result-*"))

        upload = server.upload(rows[:2])
        flip_a_bit(cli.folder / "home/storage/files" / upload.id / "0")
        batch = server.http.post("/v1/batches", json={"input_file_id": upload.id, "model": "tiny"}).json()
        errors = wait_until(lambda: cli.status(batch["id"])["errors"])
        assert "upload rows.jsonl again" in errors["data"][0]["message"]


def test_the_same_command_gets_past_a_lost_result_and_a_lost_input(cli, tiny_model):
    command = ("run", cli.write(score_rows(3)), "--model", tiny_model)
    whole = [result["logprob"] for result in parse_jsonl(cli(*command).stdout)]
    with cli.backend() as backend:
        (job,) = backend.jobs.newest()
        with (submission := Submission(command[1], model=tiny_model)).open() as source:
            key = submission.resume_key(source)
        for pattern, job_count in (("result-*", 1), ("input-*", 2)):
            backend.database.change(tables.jobs.update().values(resume_key=key))  # as if nothing had been delivered
            files_of(cli, job.id, pattern)[0].unlink()
            again = cli(*command)
            assert "damaged" in again.stderr
            assert [result["logprob"] for result in parse_jsonl(again.stdout)] == pytest.approx(whole, abs=1e-3)
            assert len(backend.jobs.newest()) == job_count
