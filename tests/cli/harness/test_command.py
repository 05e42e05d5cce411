"""`ovbatch eval`."""

import json
from functools import partial

import pytest
from lm_eval.tasks import TaskManager

from ovbatch.harness.command_line import run_harness
from ovbatch_core.errors import UsageError
from tests.cli.harness.local_tasks import FOLDER, stored
from tests.support.real_models import GPT2


def test_it_prints_the_table_and_saves_the_results_under_the_models_name_with_its_fingerprint(cli):
    settings = {"tasks": ["tiny_last_word"], "model_args": {"add_bos_token": True, "max_length": 14}, "seed": 7}
    (cli.folder / "run.yaml").write_text(json.dumps(settings))
    flags = ("--config", "run.yaml", "--include_path", FOLDER, "--batch_size", "auto", "-o", "out")
    printed = cli.installed("eval", "--model", GPT2, *flags, "--device", "cuda:0", "--threads", 2).stdout

    expected = stored("gpt2-short-with-bos")["tiny_last_word"]["metrics"]
    assert f"{expected['acc']:.4f}" in printed
    (file,) = (cli.folder / "out" / "openai-community__gpt2").glob("results_*.json")
    report = json.loads(file.read_bytes())
    assert report["results"]["tiny_last_word"]["perplexity,none"] == pytest.approx(expected["perplexity"], rel=1e-3)
    assert report["config"]["model_args"] == {"pretrained": GPT2, **settings["model_args"], "threads": 2, "seed": 7}
    with cli.backend() as backend:
        (job,) = backend.jobs.newest()
    assert (report["config"]["ovbatch_jobs"], report["config"]["model_fingerprint"]) == ([job.id], job.fingerprint)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no task is named"),
        (["--tasks", "a", "-M", "hf"], "name the model with --model"),
        (["--tasks", "a", "--log_samples"], "Specify --output_path"),
        (["--tasks", "no-such-task"], "or a task's YAML file"),
        (["--config", "missing.yaml"], "Config file not found"),
        (["--tasks", "a", "--output_path", f"{__file__}/out"], "name another --output_path"),
    ],
)
def test_wrong_usage_is_one_line(arguments, message, monkeypatch):
    # The harness would first read its thousands of built-in tasks.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", partial(TaskManager, include_defaults=False))
    with pytest.raises(UsageError, match=message):
        run_harness({"pretrained": GPT2}, arguments)
