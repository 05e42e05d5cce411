"""Stores a small home as this version writes it, for every later version to open. Run it once for each format.

python -m tests.compatibility.freeze tests/compatibility/format-N.zip
"""

import datetime
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.api.serving import Server
from tests.cluster.cluster import score_rows
from tests.support.command_line import CommandLine, wait_until
from tests.support.tiny_models import tiny_classifier, tiny_embedder, tiny_llama

HALF_DONE = ("run", "scores.jsonl", "--model", "tiny")
TEAM_HOME = "team-home"  # apart, since every request needs a key once there is one


def finished_by_command(cli):
    table = {"id": ["007", "b", "c"], "prompt": ["the", None, "x" * 500], "day": [datetime.date(2020, 1, 2)] * 3}
    pq.write_table(pa.table(table), cli.folder / "prompts.parquet")
    cli("run", "prompts.parquet", "--model", "tiny", "--max-tokens", 4, "-o", "expected/prompts.jsonl", status=3)


def finished_over_rest(cli):
    body = {"model": "tiny", "prompt": "the", "max_tokens": 2, "temperature": 0, "echo": True, "logprobs": 1}
    with Server(cli, "--model", "tiny") as server:
        batch = server.run([{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}])
        (cli.folder / "expected/batch.jsonl").write_bytes(server.sdk.files.content(batch.output_file_id).content)


def half_done(cli):
    cli.write(score_rows(1200), "scores.jsonl")
    cli("--home", "undisturbed", *HALF_DONE, "-o", "expected/scores.jsonl")
    with cli.backend() as backend:
        process = cli.start(*HALF_DONE)
        wait_until(lambda: (job := backend.jobs.newest()[0]).total == 1200 and job.counts.finished)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert backend.jobs.newest()[0].counts.finished < 1200


def with_a_team(cli):
    """Labels, classes under `auto`, and a team's embeddings."""
    cli.environment |= {"OVBATCH_HOME": str(cli.folder / TEAM_HOME), "OVBATCH_DRAFT_PRECISION": "int8"}
    tiny_classifier(cli.folder / "classifier", 3)
    tiny_embedder(cli.folder / "embedder")
    texts = cli.write([{"text": f"text {number}"} for number in range(70)], "texts.jsonl")
    cli("run", texts, "--model", "tiny", "--question", "Good?", "--labels", "yes,no", "--calibrate")
    cli("run", texts, "--model", "classifier", "--precision", "auto")
    key = cli("keys", "add", "search", "--max-waiting-rows", 10).stdout.strip()
    (cli.folder / "expected/key.txt").write_text(key)
    cli.environment["OVBATCH_API_KEY"] = "operator"
    with Server(cli, "--model", "embedder") as server:
        server.sdk.api_key = key
        body = {"model": "embedder", "input": "the"}
        server.run(
            [{"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": body}], endpoint="/v1/embeddings"
        )
    for job in cli.jobs():
        cli("results", job["id"], "-o", f"expected/{job['id']}.jsonl")
    (cli.folder / "expected/team-jobs.json").write_text(json.dumps(cli.jobs()))


def main():
    with tempfile.TemporaryDirectory() as name, CommandLine(Path(name)) as cli:
        cli.environment["OVBATCH_MODEL_CACHE"] = f"{name}/cache"
        tiny_llama(cli.folder / "tiny")
        finished_by_command(cli)
        finished_over_rest(cli)
        half_done(cli)
        with_a_team(cli)
        for path in ("cache", "undisturbed"):
            shutil.rmtree(cli.folder / path)
        for log in cli.folder.glob("*.log"):
            log.unlink()
        shutil.make_archive(sys.argv[1].removesuffix(".zip"), "zip", name)


if __name__ == "__main__":
    main()
