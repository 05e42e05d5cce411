import re
from pathlib import Path

import pytest

from ovbatch.diagnostics.selftest import report
from ovbatch.diagnostics.selftest.checks import check_model
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.models.cache import prepare
from tests.support.tiny_bert import tiny_bert
from tests.support.tiny_models import tiny_chat_model, tiny_embedder, tiny_llama

LANGUAGE_ROWS = [
    "completion", "long completion", "chat", "logprobs", "choices", "long text", "labels", "JSON schema", "tool call",
    "reranking",
]  # fmt: skip


def results(text):
    return re.findall(r"^\| ([\w ]+?) +\| (ok|FAIL|skip) ", text, re.MULTILINE)


def test_every_kind_of_row_is_compared_and_the_report_names_nothing_of_the_users(cli):
    private = cli.folder / "private"
    models = [tiny_chat_model(private / "chat"), tiny_bert(private / "embed")]
    models += [tiny_bert(private / str(labels), labels=labels) for labels in (1, 3)]
    cli.environment.update(OVBATCH_MODEL_CACHE=str(private / "cache"), OVBATCH_API_KEY="private-key-0123456789")
    printed = cli("selftest", "--device", "CPU", *(f"--model={model}" for model in models)).stdout
    assert results(printed) == [(kind, "ok") for kind in (*LANGUAGE_ROWS, "embedding", "reranking", "classification")]
    assert len(re.findall(r"\d\.\d\d s ", printed)) == 3 * 13
    assert printed.endswith("13 passed, 0 failed, 0 skipped.\n")
    assert re.search(r"openvino \d{4}\.\d", printed)
    assert "private" not in printed


def test_a_missing_device_is_named_before_any_model_is_fetched(cli):
    assert "cannot run on GPU.9" in cli("selftest", "--device", "GPU.9", "-m", "no/such", status=2).stderr


def test_a_device_with_other_answers_fails_each_kind_that_the_model_can_run(tiny, tmp_path):
    """The wrong device is played by engines on other weights."""
    other = prepare(str(tiny_llama(tmp_path / "other", seed=1)), tmp_path / "cache")
    wrong = ModelEngines(tiny.engines.model, Device())
    wrong.build = ModelEngines(other, Device()).build
    checks = {check.kind: check for check in check_model(wrong)}
    assert {check.verdict for check in checks.values()} == {"FAIL", "skip"}
    assert min(checks[kind].drift for kind in ("completion", "logprobs", "choices", "long text")) > 0.01
    assert "chat template" in checks["chat"].problem


def test_an_error_of_the_device_is_reported_without_its_paths(tmp_path, monkeypatch):
    model = prepare(str(tiny_embedder(tmp_path / "source")), tmp_path / "my cache")

    def build(kind, tokens):
        raise RuntimeError(f"Exception from src/plugin.cpp:54:\ncannot read {model.folder}/a.bin\n")

    broken, lines = ModelEngines(model, Device()), []
    broken.build = build
    monkeypatch.setattr(report, "ModelEngines", lambda *_: broken)
    assert not report.write_report([model], Device(), lines.append)
    assert results("\n".join(lines)) == [("embedding", "FAIL")]
    assert lines[-2] == "\n- embedding: Exception from src/plugin.cpp:54: cannot read (path)"


@pytest.mark.parametrize("path", [r"C:\Users\ann\a.cl", "/tmp/ann/a.cl", "~/ann", "https://ann:key@localhost/a"])
def test_any_path_or_address_is_left_out(path):
    assert report.without_paths(f"in {path} at src/a.cpp", Path("/cache")) == "in (path) at src/a.cpp"
