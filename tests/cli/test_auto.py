"""`--precision auto` through the command and the server, with an int8 draft on any processor."""

import json
import re

import pyarrow.parquet as pq

from ovbatch.terminal import auto
from ovbatch_core.domain.auto import AutoCounts
from ovbatch_core.protocol.openai.batch import Batch
from ovbatch_worker.engines.device import Device
from tests.api.serving import Server
from tests.support.command_line import parse_jsonl
from tests.support.job_fixture import JobFixture

ROWS = [{"context": f"{number} is", "choices": ["ab", "cd"], "gold": 0} for number in range(100)]


def test_a_server_s_jobs_get_exact_s_decisions_and_say_what_was_done(cli, tiny_model):
    cli.environment["OVBATCH_DRAFT_PRECISION"] = "int8"
    with Server(cli, f"--model=tiny={tiny_model}", "--precision=auto", "--precision=exact") as server:
        command = ("run", cli.write(ROWS), "-m", "tiny")
        summary = cli(*command, "--precision", "auto", "-o", "auto.parquet").stderr
        job = summary.partition(" is completed")[0].split()[-1]
        exact = cli(*command, "--reuse", job)
        counts = server.http.get(f"/v1/batches/{job}").json()["auto"]
        direct = server.http.post("/v1/completions", json={"model": "tiny", "prompt": "a", "max_tokens": 1})
    table = pq.read_table(cli.folder / "auto.parquet")
    assert table["best"].to_pylist() == [row["best"] for row in parse_jsonl(exact.stdout)]
    assert "as it ran with --precision auto" in exact.stderr
    assert direct.status_code == 200

    assert counts == cli.status(job)["auto"] == json.loads(table.schema.metadata[b"ovbatch.auto"])
    assert counts["drafted"] == {"int8": 100}
    assert counts["largest_drift"] > 0
    assert f"{counts['close'] + counts['sampled'] + counts['audited']} of them" in summary
    assert f"and {counts['recomputed_tokens']} again in float32" in summary
    assert re.search(r"skipped +200 tokens", summary)


def test_a_job_s_drift_is_the_largest_of_its_shards_and_a_miss_is_told():
    counts = AutoCounts(audited=3, missed=1, largest_drift=0.5) + AutoCounts(audited=4, largest_drift=0.25)
    assert counts.largest_drift == 0.5
    assert "in 1 of 7 rows, and widened the threshold" in dict(auto.auto_lines(counts))["audit"]


def test_only_a_long_exact_run_of_decisions_is_told_of_auto(cli, monkeypatch):
    with cli.backend() as backend:
        jobs = JobFixture(cli.folder, backend)
        scored, embedded = (Batch.of(jobs.run(rows)) for rows in (ROWS[:1], [{"text": "a"}]))
    monkeypatch.setattr(auto, "fastest_precision", lambda device: "int8")
    assert "in int8" in auto.auto_hint(scored, 600, Device())
    assert not any(
        auto.auto_hint(*each) for each in [(scored, 9, Device()), (embedded, 600, Device()), (scored, 600, None)]
    )
    monkeypatch.setattr(auto, "fastest_precision", lambda device: None)
    assert auto.auto_hint(scored, 600, Device()) is None
