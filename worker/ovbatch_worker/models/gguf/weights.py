"""Dequantises a GGUF file's tensors, and writes them under the names and in the order that transformers uses."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures.weights import BFLOAT16, Array, write_tensors
from ovbatch_worker.models.gguf.config import ROPE_FACTORS
from ovbatch_worker.models.gguf.reader import GgufFile
from ovbatch_worker.models.prepared import LARGE_PARAMETER_COUNT
from ovbatch_worker.models.progress import Progress

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_PROJECTIONS = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def tensor_names(file: GgufFile, config: dict[str, Any]) -> dict[str, str]:
    """Each tensor's name in transformers. One that the builder would not read is refused."""
    layer = _LAYER_NORMS | _PROJECTIONS | (_HEAD_NORMS if config["model_type"] == "qwen3" else {})
    parts = {f"{stored}.weight": f"{name}.weight" for stored, name in layer.items()}
    parts |= {f"{stored}.bias": f"{name}.bias" for stored, name in _PROJECTIONS.items()}
    names = {f"{stored}.weight": f"{name}.weight" for stored, name in _OUTER.items()}
    for index in range(config["num_hidden_layers"]):
        names |= {f"blk.{index}.{stored}": f"model.layers.{index}.{name}" for stored, name in parts.items()}
    if unknown := file.tensors.keys() - names.keys() - {ROPE_FACTORS}:
        raise file.unsupported(f"has the tensor {min(unknown)}, which a plain {config['model_type']} lacks")
    return {stored: name for stored, name in names.items() if stored in file.tensors}


def write_weights(file: GgufFile, config: dict[str, Any], folder: Path, progress: Progress) -> None:
    """One file for each tensor, so that only one is in memory at a time."""
    names = tensor_names(file, config)
    # Rounding to 16 bits moves a weight by under 0.05%, and halves a large model.
    dequantised = np.dtype(np.float16 if file.parameter_count >= LARGE_PARAMETER_COUNT else np.float32)
    progress.begin("unpacking", sum(tensor.n_bytes for tensor in file.tensors.values()))
    for number, (stored, name) in enumerate(names.items(), 1):
        values = _values(file, file.tensors[stored], dequantised)
        if config["model_type"] == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            # llama.cpp rotates a head's neighbouring values against each other, and transformers its two halves.
            pairs = values.reshape(-1, config["head_dim"] // 2, 2, *values.shape[1:])
            values = pairs.swapaxes(1, 2).reshape(values.shape)
        write_tensors(folder / f"model-{number:05}-of-{len(names):05}.safetensors", {name: values})
        progress.advance(file.tensors[stored].n_bytes)


def _values(file: GgufFile, tensor: gguf.ReaderTensor, dequantised: np.dtype[Any]) -> Array:
    values: Array
    with np.errstate(all="ignore"):
        match tensor.tensor_type.name:
            case "F32" | "F16":
                values = tensor.data
            case "BF16":
                values = tensor.data.view(BFLOAT16)
            case other:
                try:
                    values = gguf.dequantize(tensor.data, tensor.tensor_type).astype(dequantised, copy=False)
                except NotImplementedError:
                    raise ModelError(f"{file.name} has weights of type {other}; use another quantisation") from None
        if not np.isfinite(values).all():
            raise ModelError(f"{file.name} is damaged: {tensor.name} holds NaN or infinity; copy or download it again")
    return values
