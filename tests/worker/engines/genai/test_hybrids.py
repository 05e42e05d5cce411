"""A hybrid generates what transformers does. tests/peers/hybrid_reference.py made the model and the tokens."""

import json
import shutil
from pathlib import Path

import pytest

from ovbatch.commands.exit_codes import ExitCode
from ovbatch_core.domain.requests import Sampling
from ovbatch_core.errors import ModelError
from ovbatch_worker.engines.accuracy import take_sample
from ovbatch_worker.engines.base import LanguageTask
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.convert import prepare as conversion
from tests.support.command_line import parse_jsonl


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    shutil.unpack_archive(Path(__file__).with_name("lfm2.zip"), folder := tmp_path_factory.mktemp("lfm2"))
    return folder


@pytest.fixture(scope="module")
def model(source, tmp_path_factory):
    return prepare(str(source), tmp_path_factory.mktemp("cache"))


def generate(engine, cases):
    greedy = {"temperature": 0, "seed": 0, "ignore_eos": True}
    tasks = [LanguageTask(tuple(prompt), sampling=Sampling(max_tokens=len(rest), **greedy)) for prompt, rest in cases]
    for task in tasks:
        engine.add(task)
    finished = {}
    while engine.is_busy:
        finished.update(engine.step())
    assert not any(outcome.shared_tokens for outcome in finished.values())
    return [list(finished[task].generated) for task in tasks]


@pytest.mark.parametrize("cache_tokens", [1_600, 16_000], ids=["three states", "a state for each"])
def test_greedy_tokens_are_those_of_transformers_alone_and_in_a_batch(source, model, cache_tokens):
    cases = json.loads((source / "greedy.json").read_bytes())
    engine, expected = ModelEngines(model, Device()).build("pipeline", cache_tokens), [rest for _, rest in cases]
    assert [generate(engine, [case])[0] for case in cases] == expected
    assert generate(engine, cases) == expected


def test_a_graph_that_the_pipeline_gets_wrong_is_refused(source, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "add_position_ids", lambda graph: None)
    with pytest.raises(ModelError, match=r"computes .*, a lfm2, wrongly"):
        prepare(str(source), tmp_path)


def test_its_accuracy_cannot_be_measured(model):
    with pytest.raises(ModelError, match="gives no logprobs"):
        take_sample(ModelEngines(model, Device()))


def test_a_row_that_needs_logits_fails_alone_and_check_says_so(source, cli, tmp_path):
    cli.environment["OVBATCH_MODEL_CACHE"] = str(tmp_path / "cache")  # a model is described before its conversion
    plain = {"prompt": "a", "max_tokens": 2}
    rows = cli.write([plain, plain | {"logprobs": 1}, {"context": "a", "choices": ["b", "c"]}, plain])
    checked = cli("check", rows, "--model", source, status=ExitCode.SOME_ROWS_FAILED)
    assert "since it has recurrent state" in checked.stderr
    assert "2 unsupported_by_model" in checked.stdout
    assert "a ready OpenVINO IR" in checked.stdout
    results = parse_jsonl(cli("run", rows, "--model", source, status=ExitCode.SOME_ROWS_FAILED).stdout)
    assert ["unsupported_by_model" in json.dumps(result) for result in results] == [False, True, True, False]
