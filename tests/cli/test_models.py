"""The commands around models, devices and memory."""

import json
import re

import pytest

from ovbatch_worker.engines.device import present_devices
from tests.reference import TOLERANCE, cases, stored_reference
from tests.reference.checks import check_embeddings, check_openai_rows
from tests.support.command_line import PROGRAM, parse_jsonl
from tests.support.real_models import GPT2, MINILM, SMOLLM


def test_a_model_is_added_listed_checked_and_removed(cli, tiny_model, tmp_path):
    cli.environment["OVBATCH_MODEL_CACHE"] = str(tmp_path / "cache")
    assert "llama language model" in cli("models", "add", tiny_model).stdout
    assert [entry["model"] for entry in json.loads(cli("models", "list", "--json").stdout)] == [tiny_model]
    report = cli("models", "check", tiny_model, "--precision", "half").stdout
    assert float(re.search(r"largest (\S+)", report)[1]) < 0.5
    assert "times that of exact" in report
    cli("models", "remove", tiny_model)
    assert "No model" in cli("models", "list").stdout
    assert "not in the model cache" in cli("models", "remove", tiny_model, status=2).stderr


def test_a_missing_device_lists_those_present(cli, tiny_model):
    refused = cli("run", cli.write([{"text": "a"}]), "-m", tiny_model, "--device", "GPU.9", status=2)
    assert "cannot run on GPU.9; this machine has CPU" in refused.stderr


def test_doctor_passes_on_one_machine_and_names_a_storage_that_cannot_be_written(cli):
    assert {line.split()[1] for line in cli("doctor").stdout.splitlines() if line[0] != " "} >= {
        *("device", "instructions", "memory", "database", "storage", "broker", "workers")
    }
    cli.environment["OVBATCH_STORAGE_URL"] = str(cli.write([]) / "below-a-file")
    assert re.search(r"FAIL +storage .*\n +check OVBATCH_STORAGE_URL", cli("doctor", status=1).stdout)


def run_with_limit(cli, gigabytes, *flags):
    """Under a real limit on the address space, on one thread so that it means the same on any machine."""
    cli("models", "add", GPT2)
    cli.environment |= {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    source = cli.write([{"context": cases.PAIRS[0][0], "continuation": cases.PAIRS[0][1]}])
    limited = ("bash", "-c", f'ulimit -v {int(gigabytes * 1e6)}; exec "$@"', "-", PROGRAM)
    process = cli.start("run", source, "-m", GPT2, "--threads", 1, "-o", "out.jsonl", *flags, program=limited)
    process.wait()
    return process.returncode, process.log.read_text()


@pytest.mark.parametrize(
    ("flags", "notice"),
    [((), "so the cache holds only"), (("--cache-gb", 8), "cannot allocate the cache; trying half")],
)
def test_a_worker_with_little_memory_finishes_with_a_smaller_cache(cli, flags, notice):
    status, log = run_with_limit(cli, 4, *flags)
    assert status == 0, log
    assert notice in log
    (result,) = parse_jsonl((cli.folder / "out.jsonl").read_text())
    assert result["logprob"] == pytest.approx(stored_reference(GPT2)["pairs"][0][0], abs=TOLERANCE)


def test_a_model_that_cannot_fit_fails_with_the_numbers(cli):
    status, log = run_with_limit(cli, 2.6)
    assert status == 2, log
    assert re.search(r"needs \d\.\d GB of memory and \d\.\d GB is free", log)


@pytest.mark.skipif(not any(name.startswith("GPU") for name in present_devices()), reason="needs an Intel GPU")
def test_a_gpu_gives_the_reference_answers(cli):
    check_openai_rows(cli, SMOLLM, stored_reference(SMOLLM), "--device", "GPU")
    check_embeddings(cli, MINILM, stored_reference(MINILM), "--device", "GPU")
