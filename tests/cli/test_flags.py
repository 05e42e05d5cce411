"""What the flags make of a job."""

import json

import pytest

from ovbatch_core.domain.jobs import ModelVersion
from tests.support.command_line import wait_until


@pytest.mark.quick
def test_the_flags_become_the_jobs_options(cli):
    (cli.folder / "schema.json").write_text(json.dumps(schema := {"type": "integer"}))
    flags = ["--priority", 5, "--seed", 0, "--stop", "\n", "--stop", "Q:", "--thinking", "off"]
    job_id = cli("submit", cli.write([{"prompt": "a"}]), "-m", "any", *flags, "--json-schema", "schema.json").stdout
    with cli.backend() as backend:
        job = backend.jobs.get(job_id.strip())
    assert job.priority == 5
    assert job.options.defaults == {
        "seed": 0,
        "stop": ["\n", "Q:"],
        "chat_template_kwargs": {"enable_thinking": False},
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }


def test_a_settings_flag_outranks_its_variable(cli):
    cli("--home", "elsewhere", "list")
    assert (cli.folder / "elsewhere/ovbatch.db").exists()
    assert not (cli.folder / "home").exists()


def test_a_cancel_ends_though_the_only_worker_has_died(cli):
    cli.environment["OVBATCH_LEASE_SECONDS"] = "1"
    job = cli("submit", cli.write([{"prompt": "a"}]), "-m", "any").stdout.strip()
    with cli.backend() as backend:
        assert backend.shards.claim("dead", [ModelVersion("any", "exact", "print", None)])
        assert backend.jobs.cancel(job).status == "cancelling"
    assert "is cancelled" in cli("status", job, "--watch", status=1).stdout


def test_run_leaves_a_job_to_the_worker_that_serves_its_name(cli, tiny_model):
    cli.start("worker", "--model", f"tuned={tiny_model}")
    with cli.backend() as backend:
        wait_until(backend.workers.statuses, "the worker")
    done = cli("run", cli.write([{"text": "some words"}]), "--model", "tuned", "--threads", 1)
    assert "1 of 1 succeeded" in done.stderr
    assert "its own flags for the device and the model apply" in done.stderr
