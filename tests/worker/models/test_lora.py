"""A LoRA adapter gives the model that its sum with the base would."""

import numpy as np
import pytest

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures.weights import as_float32, write_tensors
from ovbatch_worker.models.cache import prepare
from tests.support.tiny_models import logits, replace_weights, tensors_of, tiny_llama, write_json

MODULE = "model.layers.1.self_attn.v_proj"
DOWN = np.random.default_rng(1).standard_normal((4, 32), np.float32) / 8
UP = np.random.default_rng(2).standard_normal((16, 4), np.float32) / 8


def adapter(folder, base, module=MODULE, **settings):
    plain = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 4, "lora_alpha": 12}
    write_json(folder / "adapter_config.json", plain | settings)
    name = f"base_model.model.{module}"
    tensors = {f"{name}.lora_A.weight": DOWN, f"{name}.lora_B.weight": UP}
    write_tensors(folder / "adapter_model.safetensors", tensors)
    return str(folder)


@pytest.mark.parametrize(
    ("settings", "scale"), [({}, 3), ({"use_rslora": True}, 6), ({"alpha_pattern": {"v_proj": 2}}, 0.5)]
)
def test_an_adapter_is_merged_at_its_scale(checkpoint, cache, tmp_path, settings, scale):
    before = {path: path.read_bytes() for path in checkpoint.iterdir()}
    merged = prepare(adapter(tmp_path / "adapter", checkpoint, **settings), cache)
    assert {path: path.read_bytes() for path in checkpoint.iterdir()} == before

    tensors = tensors_of(checkpoint)
    tensors[f"{MODULE}.weight"] = as_float32(tensors[f"{MODULE}.weight"]) + scale * UP @ DOWN
    summed = prepare(str(replace_weights(checkpoint, tensors)), cache)
    np.testing.assert_allclose(logits(merged), logits(summed), atol=1e-5)


def test_a_base_that_has_moved_is_named_and_a_change_to_it_is_noticed(checkpoint, cache, tmp_path):
    moved = adapter(tmp_path / "adapter", tmp_path / "gone")
    with pytest.raises(ModelError, match="is not here; name it with --base"):
        prepare(moved, cache)
    first = prepare(moved, cache, base=str(checkpoint))
    tiny_llama(checkpoint, seed=1)
    assert prepare(moved, cache, base=str(checkpoint)).fingerprint != first.fingerprint


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "of type IA3"),
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"module": "model.layers.7.self_attn.v_proj"}, "does not fit its base"),
        ({"module": "model.layers.1.self_attn.q_proj"}, "does not fit its base"),
    ],
)
def test_other_adapters_are_refused(checkpoint, cache, tmp_path, settings, message):
    with pytest.raises(ModelError, match=message):
        prepare(adapter(tmp_path / "adapter", checkpoint, **settings), cache)


def test_a_base_is_refused_for_a_whole_model(checkpoint, cache):
    with pytest.raises(ModelError, match="is not an adapter"):
        prepare(str(checkpoint), cache, base=str(checkpoint))
