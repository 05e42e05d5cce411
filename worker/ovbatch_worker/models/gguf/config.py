"""Turns a GGUF file's metadata into transformers' config.json, and refuses a setting that it does not know."""

from typing import Any

import numpy as np

from ovbatch_worker.models.gguf.reader import GgufFile

ROPE_FACTORS = "rope_freqs.weight"

# Mistral and SmolLM2 are stored as llama.
_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def read_config(file: GgufFile) -> dict[str, Any]:
    architecture = file["general.architecture"]
    if architecture not in _CLASSES:
        raise file.unsupported(f"has the architecture {architecture}, and GGUF works for {', '.join(_CLASSES)}")
    prefix = f"{architecture}."
    settings = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    config = {name: file[prefix + key] for key, name in _SIZES.items()}
    # The defaults here are those of the format.
    heads = config["num_attention_heads"]
    head_size = settings.pop("attention.key_length", config["hidden_size"] // heads)
    config |= {
        "model_type": architecture,
        "architectures": [_CLASSES[architecture]],
        "vocab_size": len(file["tokenizer.ggml.tokens"]),
        "num_key_value_heads": settings.pop("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rope_parameters": _pop_rope(file, settings, head_size),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # Left out, they would be the class's defaults, which belong to another vocabulary.
        "bos_token_id": file.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": file.metadata.get("tokenizer.ggml.eos_token_id"),
    }
    implied = {
        "vocab_size": config["vocab_size"],
        "attention.value_length": head_size,
        "rope.dimension_count": head_size,
        "attention.causal": True,
        "expert_count": 0,
        "expert_used_count": 0,
    }
    for key, value in settings.items():
        if key not in _SIZES and value != implied.get(key):
            raise file.unsupported(f"sets {prefix}{key} to {value}, which ovbatch does not follow in GGUF")
    return config


def _pop_rope(file: GgufFile, settings: dict[str, Any], head_size: int) -> dict[str, Any]:
    theta = settings.pop("rope.freq_base", 10_000.0)
    if ROPE_FACTORS in file.tensors:
        return {"rope_theta": theta, **_llama3_rope(file, theta, head_size)}
    if settings.get("rope.scaling.type") == "linear" and "rope.scaling.factor" in settings:
        del settings["rope.scaling.type"]
        return {"rope_theta": theta, "rope_type": "linear", "factor": settings.pop("rope.scaling.factor")}
    if settings.get("rope.scaling.type") == "none":
        del settings["rope.scaling.type"]
    return {"rope_theta": theta, "rope_type": "default"}


def _llama3_rope(file: GgufFile, theta: float, head_size: int) -> dict[str, Any]:
    """The file has a divisor for each frequency in place of the settings, so those of Llama 3.1 must give them."""
    divisors = file.tensors[ROPE_FACTORS].data
    factor = float(divisors.max())
    low, high, length = _LLAMA3_ROPE.values()
    turns = length / (2 * np.pi) * theta ** -(np.arange(0, head_size, 2) / head_size)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    if divisors.shape != kept.shape or not np.allclose(1 / divisors, kept + (1 - kept) / factor, rtol=1e-4, atol=0):
        raise file.unsupported("scales RoPE by other factors than Llama 3 does")
    return {"rope_type": "llama3", "factor": factor, **_LLAMA3_ROPE}
