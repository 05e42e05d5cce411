"""Each architecture and option of the builders, and the route through optimum-intel, against transformers."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ovbatch_core.domain.requests import Sampling
from ovbatch_core.errors import ModelError
from ovbatch_worker.engines.base import LanguageTask
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.models.cache import prepare
from tests.peers.tiny_models import GEMMA3, assert_agrees, load_reference, logprobs, run, save_tiny

GROUPED = {"num_key_value_heads": 2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.7, 2.0, 3.0],
    "long_factor": [5.0] * 6,
}
SECOND_SLIDES = {**GROUPED, "sliding_window": 20, "use_sliding_window": True, "max_window_layers": 1}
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
    "mistral, sliding window": ("mistral", {**GROUPED, "sliding_window": 16}),
    "qwen2, one layer slides": ("qwen2", SECOND_SLIDES),
    "qwen3, one layer slides": ("qwen3", {**SECOND_SLIDES, "head_dim": 32}),
    "smollm3, one layer slides": ("smollm3", {**SECOND_SLIDES, "no_rope_layer_interval": 2}),
    "yarn": ("qwen2", {**GROUPED, "rope_parameters": YARN}),
    "yarn, own ramp": ("llama", {"rope_parameters": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}}),
    "yarn, own amplitude": ("llama", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
    "yarn, mscale": ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "phi-3": ("phi3", {"sliding_window": 47, "dtype": torch.bfloat16}),
    "phi-4": ("phi3", GROUPED),
    "phi-4 mini": ("phi3", {**GROUPED, "rope_parameters": LONGROPE, "original_max_position_embeddings": 128}),
    "gemma 3": ("gemma3_text", {**GEMMA3, "dtype": torch.bfloat16}),
    "gemma 3, scaled and capped": (
        "gemma3_text",
        {**GEMMA3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "final_logit_softcapping": 3.0},
    ),
    "gpt-neox": ("gpt_neox", {"dtype": torch.float16}),
    "gpt-neox, in sequence": ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 1.0, "attention_bias": False}),
    "gpt-neox, tied": ("gpt_neox", {"tie_word_embeddings": True, "hidden_act": "gelu_fast"}),
}
EXPORTED = {
    "another family": ("starcoder2", {**GROUPED, "dtype": torch.float16}),
    "sliding window": ("mistral", {**GROUPED, "sliding_window": 16, "hidden_act": "relu2", "dtype": torch.bfloat16}),
}


@pytest.mark.parametrize("case", BUILT)
def test_a_built_graph_agrees_with_transformers(case, tmp_path, capsys):
    model_type, options = BUILT[case]
    source = save_tiny(tmp_path / "model", model_type, **options)
    model, reference = prepare(source, tmp_path / "cache"), load_reference(source)
    assert "optimum" not in capsys.readouterr().err
    assert model.max_length == options.get("original_max_position_embeddings", 256)
    assert_agrees(model, reference)


@pytest.mark.parametrize("window", [5, 32, 75])
@pytest.mark.parametrize(("model_type", "options"), [("mistral", GROUPED), ("gemma3_text", GEMMA3)])
@torch.no_grad()
def test_a_window_holds_over_shared_prefixes_and_long_prompts(model_type, options, window, tmp_path):
    sizes = {"sliding_window": window, "max_position_embeddings": 4096}
    source = save_tiny(tmp_path / "model", model_type, **options | sizes)
    engines, reference = (
        ModelEngines(prepare(source, tmp_path / "cache"), Device(cache_gb=0.05)),
        load_reference(source),
    )
    first, second = np.random.default_rng(0).integers(2, 258, (2, 1300)).tolist()
    cuts = [(1300, 0), (3, 1), (64, 40), (100, 1), (100, 2), (130, 90), (1000, 7)]
    prompts = [(*first[:shared], *second[:own]) for shared, own in cuts]
    greedy = Sampling(max_tokens=40, temperature=0, seed=0, ignore_eos=True)

    def expected(tokens):
        return reference(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()

    # The later batches find their prefixes in the cache.
    for batch in (prompts[:1], prompts[1:], prompts):
        for task, outcome in zip(
            tasks := [LanguageTask(p, score_from=len(p) - 3) for p in batch], run(engines, tasks), strict=True
        ):
            theirs = expected(task.tokens)[[-4, -3, -2], task.tokens[-3:]]
            np.testing.assert_allclose([score.logprob for score in outcome.scores], theirs, rtol=0, atol=1e-3)
        for prompt, outcome in zip(batch, run(engines, [LanguageTask(p, sampling=greedy) for p in batch]), strict=True):
            theirs = expected((*prompt, *outcome.generated))[len(prompt) - 1 : -1]
            assert list(outcome.generated) == theirs.argmax(-1).tolist()


@torch.no_grad()
def test_pythia_is_about_as_near_to_float64_as_transformers_is_in_float32(tmp_path):
    name = "EleutherAI/pythia-70m"
    texts = [
        "The harbour was quiet before dawn.",
        "def add(a, b):\n    return a + b\n",
        " ".join(f"In {1900 + 7 * n} the keeper counted {n**3} ships, and wrote to the town." for n in range(16)),
    ]
    prompts = [tuple(tokens) for tokens in AutoTokenizer.from_pretrained(name)(texts)["input_ids"]]

    def theirs(dtype):
        reference = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        every = [reference(torch.tensor([prompt])).logits[0].log_softmax(-1) for prompt in prompts]
        return np.concatenate([each[range(len(p) - 1), p[1:]] for each, p in zip(every, prompts, strict=True)])

    truth = theirs(torch.float64)
    ours, noise = abs(logprobs(prepare(name, tmp_path), prompts) - truth), abs(theirs(torch.float32) - truth)
    # Its activations are so large that float32 itself is off by more than 1e-3, with other rounding on each CPU.
    assert ours.max() < 2 * noise.max()
    assert ours.mean() < 2 * noise.mean() < 1e-3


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
