"""`ovbatch run` compiles the model that it ran last while it reads a small input."""

import openvino as ov
import pytest

from ovbatch.connections.preload import preload_for
from ovbatch.connections.submission import Submission
from ovbatch_core.settings import read_settings
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.language.graph_split import keep_weights_in_16_bits
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.prepared import GRAPH_FILE
from ovbatch_worker.process.config import Preload
from ovbatch_worker.runner.preload import Preloader
from tests.reference import TOLERANCE, cases, stored_reference
from tests.support.real_models import SMOLLM
from tests.support.tiny_models import compiled, tiny_llama

PLAIN, SCORE = {"prompt": "a"}, {"context": "a", "continuation": " the"}
LONG = PLAIN | {"max_tokens": 2_000}


@pytest.mark.parametrize(
    ("rows", "kind", "keeps_16_bit"),
    [
        ([PLAIN], "prefix_cache", True),
        ([PLAIN | {"seed": 1}], "pipeline", True),
        ([LONG], "pipeline", False),
        ([PLAIN] * 64, "pipeline", False),
        ([LONG, SCORE], "prefix_cache", False),
        ([LONG | {"logprobs": 1}], "prefix_cache", False),
    ],
)
def test_the_engine_that_the_rows_need_is_compiled(cli, tiny_model, rows, kind, keeps_16_bit):
    model = prepare(tiny_model, read_settings().model_cache)
    preload = preload_for(Submission(cli.folder / cli.write(rows), model=tiny_model), Device(), None)
    assert preload.keeps_16_bit == keeps_16_bit
    preloader = Preloader(Preload.model_validate_json(preload.model_dump_json()))
    assert preloader.engines_for(model, Device(threads=1)) is None
    assert list(filter(preloader.engines_for(model, Device()).is_loaded, ["pipeline", "prefix_cache"])) == [kind]


def test_a_short_job_multiplies_by_the_stored_weights(tiny_model):
    def weight_types(graph):
        nodes = compiled(graph).get_runtime_model().get_ops()
        products = [node for node in nodes if node.get_rt_info()["layerType"].astype(str) == "FullyConnected"]
        return {node.get_input_element_type(1) for node in products}

    path = prepare(tiny_model, read_settings().model_cache).folder / GRAPH_FILE
    keep_weights_in_16_bits(graph := ov.Core().read_model(path))
    assert (weight_types(path), weight_types(graph)) == ({ov.Type.f32}, {ov.Type.bf16})


@pytest.mark.slow
def test_a_short_job_has_the_references_answers(cli):
    prepare(SMOLLM, read_settings().model_cache)
    expected = stored_reference(SMOLLM)["completions"][2]
    row = {"prompt": cases.PROMPTS[2], "max_tokens": len(expected["logprobs"]), "temperature": 0}
    rows = [row, {"context": row["prompt"], "continuation": expected["text"]}]
    assert preload_for(Submission(cli.folder / cli.write(rows), model=SMOLLM), Device(), None).keeps_16_bit
    generated, scored = cli.run(rows, SMOLLM)
    assert generated["completion"] == expected["text"]
    assert scored["logprob"] == pytest.approx(sum(expected["logprobs"]), abs=TOLERANCE)


def test_nothing_is_compiled_for_a_cluster_an_unknown_model_or_a_bad_row(cli, tiny_model, monkeypatch):
    def preload(row, model):
        return preload_for(Submission(cli.folder / cli.write([row]), model=model), Device(), None)

    prepare(tiny_model, read_settings().model_cache)
    assert preload(PLAIN, "no/such-model") is preload(PLAIN | {"max_tokens": "many"}, tiny_model) is None
    monkeypatch.setenv("OVBATCH_BROKER_URL", "redis://127.0.0.1:1")
    assert preload(PLAIN, tiny_model) is None


def test_a_checkpoint_that_was_overwritten_answers_and_not_the_one_that_was_preloaded(cli):
    def logprob(name, seed):
        return cli.run([SCORE], tiny_llama(cli.folder / name, seed=seed))[0]["logprob"]

    assert logprob("model", seed=1) != logprob("model", seed=2) == pytest.approx(logprob("other", seed=2))


def test_standard_input_is_left_unread_even_beside_a_file_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-").touch()
    monkeypatch.setattr("sys.stdin", None)
    assert preload_for(Submission("-", model="any"), Device(), None) is None
