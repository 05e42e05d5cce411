"""Each architecture and option of the builders, and the route through optimum-intel, against transformers."""

import json

import pytest
import torch

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.cache import prepare
from tests.peers.tiny_models import assert_agrees, load_reference, save_tiny

GROUPED = {"num_key_value_heads": 2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
BUILT = {
    "llama 2": ("llama", {}),
    "llama 3": ("llama", {**GROUPED, "rope_parameters": LLAMA3_ROPE}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "tied head, one kv head": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "own head size": ("llama", {**GROUPED, "head_dim": 32}),
    "bfloat16 in parts": ("llama", {"dtype": torch.bfloat16, "max_shard_size": "50KB"}),
    "float16, tied": ("llama", {"dtype": torch.float16, "tie_word_embeddings": True}),
    "gelu": ("llama", {"hidden_act": "gelu"}),
    "tanh gelu": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "swish": ("llama", {"hidden_act": "swish"}),
    "mistral": ("mistral", {**GROUPED, "sliding_window": None}),
    "mistral, window as long as the context": ("mistral", {**GROUPED, "sliding_window": 256}),
    "qwen2": ("qwen2", {**GROUPED, "sliding_window": 16, "use_sliding_window": False}),
    "qwen3": ("qwen3", {**GROUPED, "head_dim": 32, "tie_word_embeddings": True}),
    "smollm3": ("smollm3", {**GROUPED, "no_rope_layer_interval": 2}),
    "gpt2": ("gpt2", {}),
    "gpt2, untied, relu": ("gpt2", {"tie_word_embeddings": False, "activation_function": "relu"}),
    "gpt2, scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "dtype": torch.float16}),
    "gpt2, unscaled": ("gpt2", {"scale_attn_weights": False, "n_inner": 80}),
}
EXPORTED = {
    "gpt-neox": ("gpt_neox", {"dtype": torch.float16}),
    "sliding window": ("mistral", {**GROUPED, "sliding_window": 16, "dtype": torch.bfloat16}),
}


@pytest.mark.parametrize("case", BUILT)
def test_a_built_graph_agrees_with_transformers(case, tmp_path, capsys):
    model_type, options = BUILT[case]
    source = save_tiny(tmp_path / "model", model_type, **options)
    model, reference = prepare(source, tmp_path / "cache"), load_reference(source)
    assert "optimum" not in capsys.readouterr().err
    assert_agrees(model, reference)


@pytest.mark.parametrize("case", EXPORTED)
def test_an_exported_graph_agrees_with_transformers_and_is_stored_as_published(case, tmp_path, capfd):
    model_type, options = EXPORTED[case]
    source = save_tiny(tmp_path / "model", model_type, **options)
    model, reference = prepare(source, tmp_path / "cache"), load_reference(source)
    printed = capfd.readouterr()
    assert printed.out == ""
    assert "exporting with optimum-intel" in printed.err
    assert (model.architecture, model.max_length) == (model_type, 256)
    assert (model.folder / "openvino_model.bin").stat().st_size < 2.2 * reference.num_parameters()
    assert_agrees(model, reference)


def test_a_failed_export_gives_its_cause_in_one_line(tmp_path):
    source = save_tiny(tmp_path / "model", "ctrl", dff=96)
    with pytest.raises(ModelError, match=r"^optimum-intel cannot export .*ctrl.*$"):
        prepare(source, tmp_path / "cache")


def test_a_models_own_code_runs_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    source = save_tiny(tmp_path / "model", "llama")
    reference = load_reference(source)
    reference.model.norm.variance_epsilon = 0.5
    (tmp_path / "model" / "damped.py").write_text(
        "from transformers import LlamaForCausalLM\n"
        "class Damped(LlamaForCausalLM):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.model.norm.variance_epsilon = 0.5\n"
    )
    config = tmp_path / "model" / "config.json"
    own_code = {"auto_map": {"AutoModelForCausalLM": "damped.Damped"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own_code))
    assert_agrees(prepare(source, tmp_path / "cache", trust_remote_code=True), reference)
