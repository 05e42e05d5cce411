"""What an earlier version stored still opens, exports and resumes. The archives are never written again."""

import datetime
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from ovbatch_core.errors import DamagedError
from ovbatch_core.jobs.export import Export
from tests.api.serving import Server
from tests.compatibility.freeze import HALF_DONE, TEAM_HOME
from tests.support.command_line import parse_jsonl
from tests.support.damage import BREAKAGES, damaged, flipped_bits

only_format_1 = pytest.mark.parametrize("stored", ["format-1"], indirect=True)


@pytest.fixture(params=["format-1", "format-2"])
def stored(request, cli):
    """The half-done job, the one made over REST and the one made by the command."""
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.zip"), cli.folder)
    cli.environment["OVBATCH_MODEL_CACHE"] = str(cli.folder / "cache")
    return cli.jobs()


def expected(cli, name):
    return parse_jsonl((cli.folder / "expected" / name).read_text())


def assert_holds(results, earlier):
    """A later version may add fields."""
    assert [{name: new[name] for name in old} for new, old in zip(results, earlier, strict=True)] == earlier


def test_finished_jobs_give_the_same_results(cli, stored):
    _, over_rest, by_command = stored
    assert_holds(parse_jsonl(cli("results", by_command["id"], status=3).stdout), expected(cli, "prompts.jsonl"))
    cli("results", by_command["id"], "-o", "out.parquet", status=3)
    assert pq.read_table(cli.folder / "out.parquet")["day"].to_pylist() == [datetime.date(2020, 1, 2)] * 3
    with Server(cli) as server:
        batch = server.sdk.batches.retrieve(over_rest["id"])
        assert_holds(server.lines(batch.output_file_id), expected(cli, "batch.jsonl"))
        assert server.lines(batch.input_file_id)[0]["custom_id"] == "a"


def test_the_same_command_resumes_the_half_done_job(cli, stored):
    half_done = stored[0]
    assert 0 < half_done["request_counts"]["completed"] < half_done["request_counts"]["total"]
    done = cli(*HALF_DONE)
    assert f"Resuming {half_done['id']}" in done.stderr
    for result, earlier in zip(parse_jsonl(done.stdout), expected(cli, "scores.jsonl"), strict=True):
        assert result["custom_id"] == earlier["custom_id"]
        assert result["logprob"] == pytest.approx(earlier["logprob"], abs=1e-3)


@pytest.mark.parametrize("stored", ["format-2"], indirect=True)
def test_labels_auto_s_counts_and_a_team_s_key_and_batch_are_kept(cli, stored):
    cli.environment["OVBATCH_HOME"] = str(cli.folder / TEAM_HOME)
    jobs = json.loads((cli.folder / "expected/team-jobs.json").read_text())
    assert_holds(cli.jobs(), jobs)
    for job in jobs:
        assert_holds(parse_jsonl(cli("results", job["id"]).stdout), expected(cli, f"{job['id']}.jsonl"))
    with Server(cli) as server, server.client(api_key=(cli.folder / "expected/key.txt").read_text()) as team:
        assert [batch.id for batch in team.batches.list()] == [jobs[0]["id"]]


@only_format_1
def test_files_without_checksums_are_refused_when_they_cannot_be_read(cli, stored):
    """A flipped bit that leaves them readable goes unnoticed. None may end in a traceback."""
    with cli.backend() as backend:
        job = backend.jobs.get(stored[2]["id"])

        def refusal():
            try:
                export = Export(backend, job)
                export.typed_schema()
            except DamagedError as error:
                return str(error)
            assert [row.number for answered in export.windows() for row, _ in answered] == [0, 1, 2]
            return ""

        for path in (cli.folder / "home/storage/jobs" / job.id).iterdir():
            content = path.read_bytes()
            for name, breakage in BREAKAGES.items():
                # Nothing in format 1 tells that a job of one window had typed columns.
                if (name, path.name) != ("deleted", "columns-0.parquet"):
                    with damaged(path, breakage(content)):
                        assert path.name in refusal()
            for flipped in flipped_bits(content, 150):
                with damaged(path, flipped):
                    refusal()


@only_format_1
def test_retry_mends_a_lost_result_and_counts_the_others_again(cli, stored):
    job_id = stored[0]["id"]
    earlier = sorted((cli.folder / "home/storage/jobs" / job_id).glob("result-*"))
    cli(*HALF_DONE)
    whole = cli.status(job_id)
    next(path for path in earlier[0].parent.glob("result-*") if path not in earlier).unlink()
    cli("retry", job_id)
    mended = cli.status(job_id)
    assert mended["request_counts"] == whole["request_counts"]
    for name in ("input_tokens", "output_tokens"):
        assert mended["usage"][name] == whole["usage"][name]
    assert mended["computed_tokens_is_estimate"]
    results = parse_jsonl(cli("results", job_id).stdout)
    logprobs = [result["logprob"] for result in expected(cli, "scores.jsonl")]
    assert [result["logprob"] for result in results] == pytest.approx(logprobs, abs=1e-3)
