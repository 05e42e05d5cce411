"""Merged LoRA adapters against PEFT running them unmerged."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ovbatch_worker.models.cache import prepare
from tests.peers.tiny_models import assert_agrees, load_reference, randomise, save_tiny

# PEFT warns of each unusual choice that these cases make on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TIED = {"tie_word_embeddings": True}
CASES = {
    "every linear layer": ("llama", {"dtype": torch.bfloat16}, {"target_modules": "all-linear"}),
    "ranks and scales by layer": (
        "qwen2",
        {"num_key_value_heads": 2},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.self_attn.v_proj": 3}},
    ),
    "trained biases": ("qwen2", {"num_key_value_heads": 2}, {"bias": "all"}),
    "both uses of a tied matrix": ("llama", TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied embeddings alone": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "whole modules": ("llama", TIED, {"modules_to_save": ["lm_head", "model.norm"]}),
    "transposed layers": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"]}),
    "fused queries, keys and values": ("gpt_neox", {}, {}),
    "an exported base": ("starcoder2", {"num_key_value_heads": 2}, {"target_modules": ["q_proj"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_merged_adapter_agrees_with_peft(case, tmp_path):
    model_type, options, settings = CASES[case]
    base = load_reference(save_tiny(tmp_path / "base", model_type, **options))
    adapted = randomise(get_peft_model(base, LoraConfig(r=4, lora_alpha=6, **settings)), seed=1)
    adapted.save_pretrained(tmp_path / "adapter")
    assert_agrees(prepare(str(tmp_path / "adapter"), tmp_path / "cache"), adapted)


def test_an_adapter_that_added_tokens_agrees_with_peft(tmp_path):
    base = load_reference(save_tiny(tmp_path / "base", "llama", **TIED))
    base.resize_token_embeddings(336, mean_resizing=False)
    adapted = randomise(get_peft_model(base, LoraConfig(r=4)), seed=1)
    adapted.save_pretrained(tmp_path / "adapter")
    model = prepare(str(tmp_path / "adapter"), tmp_path / "cache")
    assert model.vocabulary_size == 336
    assert_agrees(model, adapted)
