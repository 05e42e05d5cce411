"""int8 stays near the exact model, and is in the form that the processor's int8 units multiply."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import openvino as ov
import pytest

from ovbatch_core.domain.requests import Sampling
from ovbatch_worker.engines import int8_units
from ovbatch_worker.engines.accuracy import take_sample
from ovbatch_worker.engines.base import LanguageTask
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.int8_units import fit_to_device, has_int8_units
from ovbatch_worker.engines.language.graph_split import body_and_head
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.models.cache import list_prepared, prepare
from ovbatch_worker.models.convert import int8
from ovbatch_worker.models.prepared import GRAPH_FILE
from tests.support.tiny_models import replace_weights, tensors_of, tiny_llama

TOKENS = np.arange(10, 250, 7)[None]
IN_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
INTEGER_KERNELS, FLOAT_KERNELS = (IN_FLOAT32 | {"LP_TRANSFORMS_MODE": mode} for mode in ("YES", "NO"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    source = str(tiny_llama(folder / "llama", hidden_size=64, intermediate_size=96))
    return [prepare(source, folder / "cache", precision=precision) for precision in ("exact", "int8")]


def logits(model, properties, tokens=TOKENS):
    inputs = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "position_ids": np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape).copy(),
        "beam_idx": np.arange(len(tokens), dtype=np.int32),
    }
    graph = model if isinstance(model, ov.Model) else model.folder / GRAPH_FILE
    return ov.compile_model(graph, "CPU", properties)(inputs)["logits"]


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def generated(model, kind, prompts):
    engine = ModelEngines(model, Device()).build(kind, 1024)
    sampling = Sampling(max_tokens=4, temperature=0, seed=0, ignore_eos=True)
    tasks, finished = [LanguageTask(tuple(prompt), sampling=sampling) for prompt in prompts], {}
    for task in tasks:
        engine.add(task)
    while engine.is_busy:
        finished.update(engine.step())
    return [list(finished[task].generated) for task in tasks]


@pytest.mark.parametrize("rounds_tokens", [False, True])
def test_scores_stay_near_the_exact_ones(models, rounds_tokens, monkeypatch):
    monkeypatch.setattr(int8_units, "has_int8_units", lambda: rounds_tokens)  # the kernels are still the processor's
    exact, compressed = (take_sample(ModelEngines(model, Device(cache_gb=0.001))) for model in models)
    assert 0 < compressed.drift_from(exact).mean() < 0.05


@pytest.mark.parametrize("kind", ["pipeline", "prefix_cache"])
def test_greedy_tokens_are_the_exact_models_best_or_nearly(models, kind):
    exact, compressed = models
    prompts = TOKENS[0, :32].reshape(4, 8).tolist()
    texts = np.hstack([prompts, generated(compressed, kind, prompts)])
    expected = logits(exact, FLOAT_KERNELS, texts)[:, 7:-1]
    chosen = np.take_along_axis(expected, texts[:, 8:, None], axis=2)[..., 0]
    assert (expected.max(axis=2) - chosen).max() < 0.2 * expected.std()


def test_every_product_but_the_head_compiles_to_an_integer_kernel(models):
    body, head = body_and_head(models[1].folder / GRAPH_FILE, "llama")
    runtimes = [ov.compile_model(part, "CPU", INTEGER_KERNELS).get_runtime_model() for part in (body, head)]
    nodes = [node for runtime in runtimes for node in runtime.get_ops()]
    products = [node for node in nodes if node.rt_info["layerType"] == "FullyConnected"]
    factors = Counter(tuple(node.get_input_element_type(port).bitwidth for port in (0, 1)) for node in products)
    # Each of the two layers has five products and four rotations.
    assert factors == {(8, 8): 10, (32, 32): 8, (32, 8): 1}
    tables = [node for node in nodes if node.rt_info["layerType"] == "Gather" and node.get_input_shape(0) == [320, 64]]
    assert [node.get_input_element_type(0) for node in tables] == [ov.Type.u8]
    assert len(head.inputs) == 2  # the cut is still before the last layer's products, and not after them


def test_integer_kernels_are_used_only_where_they_do_not_saturate(models):
    expected = logits(models[1], FLOAT_KERNELS)
    is_right = error(logits(models[1], INTEGER_KERNELS), expected) < 0.02
    assert has_int8_units() == is_right
    assert ("LP_TRANSFORMS_MODE" not in Device().language_properties(models[1])) == is_right


def test_integer_kernels_give_what_floating_point_does(checkpoint, cache, monkeypatch):
    monkeypatch.setattr(int8, "_LARGEST_WEIGHT", 63)  # which saturates on no processor
    model = prepare(str(checkpoint), cache, precision="int8")
    assert error(logits(model, INTEGER_KERNELS), logits(model, FLOAT_KERNELS)) < 0.005


def test_without_int8_units_only_the_weights_are_rounded(models):
    exact, compressed = models
    graph = ov.Core().read_model(compressed.folder / GRAPH_FILE)
    fit_to_device(graph, is_cpu=False)
    assert not {"FakeQuantize", "ReduceMax"} & {node.get_type_name() for node in graph.get_ops()}
    expected = logits(exact, FLOAT_KERNELS)
    assert error(logits(graph, FLOAT_KERNELS), expected) < error(logits(compressed, FLOAT_KERNELS), expected)


def test_a_row_is_rounded_the_same_beside_any_neighbour(models):
    properties = Device().language_properties(models[1])
    first, second = (logits(models[1], properties, np.vstack([TOKENS, other])) for other in (TOKENS + 1, TOKENS * 0))
    assert np.array_equal(first[0], second[0])


def test_one_huge_channel_does_not_round_the_others_away(checkpoint, cache, monkeypatch):
    tensors = {name: tensor.astype(np.float32) for name, tensor in tensors_of(checkpoint).items()}
    for name in tensors:
        if "layernorm" in name:
            tensors[name][0] *= 100
        elif any(part in name for part in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")):
            tensors[name][:, 0] /= 100
    source = str(replace_weights(checkpoint, tensors))
    expected = logits(prepare(source, cache), FLOAT_KERNELS)
    rotated = logits(prepare(source, cache, precision="int8"), FLOAT_KERNELS)
    monkeypatch.setattr(int8, "_BLOCK", 1)
    plain = logits(prepare(source, cache / "plain", precision="int8"), FLOAT_KERNELS)
    assert error(rotated, expected) < error(plain, expected) / 1.5


def test_a_hybrid_generates_in_int8(tmp_path, cache):
    shutil.unpack_archive(Path(__file__).parents[1] / "engines/genai/lfm2.zip", tmp_path / "lfm2")
    exact, compressed = (prepare(str(tmp_path / "lfm2"), cache, precision=each) for each in ("exact", "int8"))
    prompts = TOKENS[0, :32].reshape(8, 4).tolist()
    expected, found = (np.array(generated(model, "pipeline", prompts))[:, 0] for model in (exact, compressed))
    assert (expected == found).mean() >= 0.75


def test_release_1s_int8_is_kept_and_todays_is_kept_from_release_1(checkpoint, cache):
    exact = prepare(str(checkpoint), cache)
    old_exact = exact.folder.rename(exact.folder.with_name(f"{exact.fingerprint}-v1-exact"))
    (old_exact / "checked").touch()
    fresh = prepare(str(checkpoint), cache, precision="int8")
    assert fresh.folder.name.endswith("-v2-int8")
    assert [entry.model for entry in list_prepared(cache)] == [replace(exact, folder=old_exact), fresh]
    old = fresh.folder.rename(old_exact.with_name(f"{exact.fingerprint}-v1-int8"))
    assert prepare(str(checkpoint), cache, precision="int8").folder == old
