"""Writes a checkpoint and its tokenizer as a GGUF file, in the layout of llama.cpp's converter."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import TokenType
from transformers import AutoConfig, AutoTokenizer

from tests.support.tiny_models import tensors_of


def write_gguf(
    checkpoint: Path,
    target: Path,
    quantisation: str = "F32",
    *,
    pre: str | None = "gpt-2",
    metadata: dict[str, Any] | None = None,
    tensors: dict[str, Any] | None = None,
) -> Path:
    """With no `pre`, the tokenizer is SentencePiece. `metadata` and `tensors` add entries; None removes one."""
    config = AutoConfig.from_pretrained(checkpoint)
    architecture = config.model_type
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    entries = {"general.architecture": architecture} | {f"{architecture}.{key}": size for key, size in sizes.items()}
    entries |= _tokenizer_entries(checkpoint, config.vocab_size, pre) | (metadata or {})
    writer = gguf.GGUFWriter(target, entries.pop("general.architecture"))
    for key, value in entries.items():
        if value is not None:
            writer.add_key_value(key, value, _type_of(value))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    stored = {}
    for name, tensor in tensors_of(checkpoint).items():
        if architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            rows = np.arange(len(tensor)).reshape(-1, head_size)
            tensor = tensor[np.stack(np.split(rows, 2, axis=1), axis=2).ravel()]
        stored[names.get_name(name, try_suffixes=[".weight", ".bias"])] = tensor.astype(np.float32)
    for name, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            kind = gguf.GGMLQuantizationType[quantisation if tensor.ndim == 2 else "F32"]
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def llama3_divisors(head_size: int, theta: float, factor: float) -> np.ndarray:
    """What llama.cpp's converter stores for Llama 3.1 and later."""
    wavelengths = 2 * np.pi * theta ** (np.arange(0, head_size, 2) / head_size)
    return (1 / np.interp(8192 / wavelengths, [1, 4], [1 / factor, 1])).astype(np.float32)


def _type_of(value: Any) -> gguf.GGUFValueType:
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)


def _tokenizer_entries(checkpoint: Path, size: int, pre: str | None) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    types = [TokenType.BYTE if not pre and piece.startswith("<0x") else TokenType.NORMAL for piece in pieces]
    for token, added in tokenizer.added_tokens_decoder.items():
        types[token] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    padding = range(len(pieces), size)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    entries = {
        "model": "gpt2" if pre else "llama",
        "pre": pre or "default",
        "tokens": pieces + [f"[PAD{token}]" for token in padding],
        "token_type": [int(kind) for kind in types + [TokenType.UNUSED] * len(padding)],
        "merges": [" ".join(pair) for pair in merges] if pre else None,
        "scores": None if pre else [-float(token) for token in range(size)],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "unknown_token_id": tokenizer.unk_token_id,
    }
    named = {f"tokenizer.ggml.{key}": value for key, value in entries.items()}
    return named | {"tokenizer.chat_template": tokenizer.chat_template}
