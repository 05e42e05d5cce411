"""Writes a Llama checkpoint of random bfloat16 weights, by default in the shape of Llama 3.2 1B.

    python -m tests.support.random_llama FOLDER

It costs what the real model costs in time and memory, and needs neither a licence nor PyTorch.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from ovbatch_worker.models.architectures.weights import BFLOAT16, INDEX_FILE, Array, write_tensors

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

LLAMA_1B: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def write_llama(folder: Path, config: dict[str, Any], *, seed: int = 0) -> None:
    """Writes the configuration and the weights, one file for each layer, and no tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(seed)
    parts = list(_shapes(config))
    places: dict[str, str] = {}
    for number, shapes in enumerate(parts, 1):
        file = f"model-{number:05}-of-{len(parts):05}.safetensors"
        write_tensors(folder / file, {name: _random(generator, shape) for name, shape in shapes.items()})
        places |= dict.fromkeys(shapes, file)
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _shapes(config: dict[str, Any]) -> Iterator[dict[str, tuple[int, ...]]]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
    yield {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    for index in range(config["num_hidden_layers"]):
        yield {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}


def _random(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Scaled so that activations stay near 1 from layer to layer."""
    values = generator.standard_normal(shape, np.float32)
    values = values * shape[1] ** -0.5 if len(shape) == 2 else 1 + values / 10
    bits: Array = (values.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
    return bits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a Llama of 1.2 billion random weights (2.5 GB).")
    parser.add_argument("folder", type=Path)
    target = parser.parse_args().folder
    write_llama(target, LLAMA_1B)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), target / name)
