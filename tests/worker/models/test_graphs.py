"""However the same weights are stored, they make the same graph, in a form that OpenVINO runs fast."""

import shutil
from collections import Counter

import numpy as np
import openvino as ov
import openvino.opset15 as op
import pytest
from openvino.op.util import Variable, VariableInfo
from scipy import special

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.weights import as_float32
from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.convert import prepare as conversion
from ovbatch_worker.models.convert.save import narrow_weights
from ovbatch_worker.models.paging import put_on_paged_attention
from ovbatch_worker.models.prepared import GRAPH_FILE
from tests.support.tiny_models import TINY_LLAMA, compiled, logits, replace_weights, tensors_of, tiny_llama, write_json


def running_layers(model, layer_type):
    nodes = compiled(model.folder / GRAPH_FILE).get_runtime_model().get_ops()
    return [node for node in nodes if node.get_rt_info()["layerType"].astype(str) == layer_type]


@pytest.mark.parametrize(("name", "gate"), [("silu", special.expit), ("gelu", special.ndtr)])
def test_an_activation_is_right_below_its_floor_and_hides_no_nan(name, gate):
    values = np.array([-1e30, -129, -128, -127, -20, -1, 0, 1, 1e30, np.nan], np.float32)
    x = op.parameter([-1], np.float32)
    graph = ov.Core().compile_model(
        ov.Model([layers.activation(name)(x)], [x]), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    np.testing.assert_allclose(graph(values)[0], values * gate(values), rtol=1e-5, atol=1e-9)


@pytest.fixture
def ready(checkpoint, tmp_path):
    """The checkpoint as a folder of OpenVINO IR."""
    prepared = prepare(str(checkpoint), tmp_path / "exporter")
    folder = shutil.copytree(checkpoint, tmp_path / "ready", ignore=shutil.ignore_patterns("model*"))
    for path in prepared.folder.glob("openvino_model.*"):
        shutil.copy(path, folder)
    return folder


def test_one_float32_file_equals_bfloat16_parts_which_stay_half_the_size(checkpoint, cache):
    narrow = prepare(str(checkpoint), cache)
    replace_weights(checkpoint, {name: as_float32(array) for name, array in tensors_of(checkpoint).items()})
    wide = prepare(str(checkpoint), cache)
    np.testing.assert_allclose(logits(narrow), logits(wide), atol=1e-5)
    narrow_size, wide_size = ((m.folder / "openvino_model.bin").stat().st_size for m in (narrow, wide))
    assert narrow_size < 0.55 * wide_size


def test_the_processor_fuses_the_norms_and_rope(checkpoint, cache):
    model = prepare(str(checkpoint), cache)
    assert (len(running_layers(model, "RMS")), len(running_layers(model, "RoPE"))) == (5, 4)


def test_a_large_model_is_not_widened_as_it_loads(checkpoint, cache, tmp_path, monkeypatch):
    small = prepare(str(checkpoint), cache)
    monkeypatch.setattr(conversion, "LARGE_PARAMETER_COUNT", 0)
    large = prepare(str(checkpoint), tmp_path / "other")
    np.testing.assert_allclose(logits(large), logits(small), atol=1e-5)
    marked = Counter(
        "decompression_0" in n.get_rt_info() for n in ov.Core().read_model(large.folder / GRAPH_FILE).get_ops()
    )
    assert marked[True] == 1 + 2 * 5  # the tied embeddings, and five matrices in each layer


@pytest.mark.parametrize(("value", "stored"), [(2.0**-60, "bf16"), (1 + 2**-10, "f16"), (1 + 2**-20, "f32")])
def test_exported_weights_are_narrowed_only_without_loss(value, stored):
    x = op.parameter([1, 4], np.float32)
    graph = ov.Model([op.matmul(x, op.constant(np.full((4, 4), value, np.float32)), False, True)], [x])
    narrow_weights(graph)
    [constant] = [node for node in graph.get_ops() if node.get_type_name() == "Constant"]
    assert constant.get_element_type() == getattr(ov.Type, stored)
    assert compiled(graph)(np.eye(1, 4, dtype=np.float32))[0][0, 0] == value


def test_ready_ir_loads_as_it_is_and_its_folder_is_left_alone(checkpoint, ready, cache):
    before = {path: path.stat().st_mtime_ns for path in [ready, *ready.iterdir()]}
    assert np.array_equal(logits(prepare(str(ready), cache)), logits(prepare(str(checkpoint), cache)))
    assert {path: path.stat().st_mtime_ns for path in [ready, *ready.iterdir()]} == before


def test_model_servers_layout_gives_its_newest_version(ready, cache, tmp_path):
    newest = shutil.copytree(ready, tmp_path / "served" / "10")
    for path in list(newest.glob("openvino_model.*")):
        path.rename(path.with_stem("llama"))
    (newest / "config.json").rename(newest.parent / "config.json")
    (shutil.copytree(ready, tmp_path / "served" / "9") / "openvino_model.bin").write_bytes(b"")
    assert prepare(str(newest.parent), cache) == prepare(str(ready), cache)


@pytest.mark.parametrize(
    "limit",
    [
        {"model_type": "mistral", "sliding_window": 32},
        {
            "rope_scaling": {
                "rope_type": "longrope",
                "original_max_position_embeddings": 32,
                "factor": 4.0,
                "short_factor": [1.0] * 8,
                "long_factor": [2.0] * 8,
            }
        },
    ],
)
def test_a_ready_graph_is_used_only_as_far_as_paged_attention_is_right(ready, cache, tmp_path, limit):
    shutil.copy(tiny_llama(tmp_path / "limited", **limit) / "config.json", ready)
    assert prepare(str(ready), cache).max_length == 32


def test_a_ready_graph_without_a_cache_is_refused(ready, cache):
    tokens = op.parameter([-1, -1], np.int64, name="input_ids")
    scores = op.gather(op.constant(np.eye(320, dtype=np.float32)), tokens, 0)
    scores.output(0).set_names({"logits"})
    ov.save_model(ov.Model([scores], [tokens]), ready / GRAPH_FILE)
    with pytest.raises(ModelError, match=r"keeps no cache.*text-generation-with-past"):
        prepare(str(ready), cache)


def test_a_ready_graph_with_recurrent_state_is_refused_by_name(ready, cache):
    graph = ov.Core().read_model(ready / GRAPH_FILE)
    info = VariableInfo()
    info.variable_id, info.data_shape, info.data_type = "running_sum", ov.PartialShape([1]), ov.Type.f32
    variable = Variable(info)
    state = op.read_value(op.constant(np.zeros(1, np.float32)), variable)
    scores = op.add(graph.get_results()[0].input_value(0), state)
    graph.get_results()[0].input(0).replace_source_output(scores.output(0))
    graph.add_variables([variable])
    graph.add_sinks([op.assign(op.add(state, np.ones(1, np.float32)), variable)])
    ov.save_model(graph, ready / "1" / GRAPH_FILE)
    with pytest.raises(ModelError, match=r"paged attention cannot serve .*, a llama"):
        prepare(str(ready), cache)


def test_a_ready_graph_that_lost_its_models_attention_cap_is_refused(ready, cache, tmp_path):
    shutil.copy(tiny_llama(tmp_path / "gemma", model_type="gemma2", sliding_window=None) / "config.json", ready)
    with pytest.raises(ModelError, match=r"cannot cap attention scores .*, a gemma2"):
        prepare(str(ready), cache)


def test_a_sliding_window_reaches_paged_attention_in_just_its_layers(cache, tmp_path):
    settings = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    model = prepare(str(tiny_llama(tmp_path / "model", **settings)), cache)
    put_on_paged_attention(graph := ov.Core().read_model(model.folder / GRAPH_FILE))
    attentions = [node for node in graph.get_ordered_ops() if node.get_type_name() == "PagedAttentionExtension"]
    windows = compiled(ov.Model([node.input_value(10) for node in attentions], []))([])
    assert ([int(window) for window in windows.values()], model.max_length) == ([0, 5], 128)


def test_a_decoder_classifies_by_its_last_token_however_it_is_padded(checkpoint, cache):
    """With three tokens' embeddings for a head, its logits are the language model's for those tokens."""
    expected, tensors = logits(prepare(str(checkpoint), cache))[:, :3], tensors_of(checkpoint)
    replace_weights(checkpoint, tensors | {"score.weight": tensors["model.embed_tokens.weight"][:3]})
    head = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"1": "b", "2": "c", "0": "a"}}
    write_json(checkpoint / "config.json", TINY_LLAMA | head)
    model = prepare(str(checkpoint), cache)
    assert (model.kind, model.labels, model.activation) == ("classifier", ("a", "b", "c"), "softmax")
    tokens = np.tile(np.arange(10, 50, 3), (2, 1))
    mask = (np.arange(14) < [[14], [4]]).astype(np.int64)
    given = compiled(model.folder / GRAPH_FILE)([tokens, mask, np.zeros_like(tokens)])["logits"]
    np.testing.assert_allclose(given, expected[[13, 3]], atol=1e-5)
