"""Writes a Llama checkpoint with a byte-level tokenizer as llama.cpp's model file."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (it lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file


def write_gguf(checkpoint: Path, target: Path, matrix_type: gguf.GGMLQuantizationType) -> None:
    config = json.loads((checkpoint / "config.json").read_bytes())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise ValueError("only a plain Llama can be written")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(unfinished := target.with_suffix(".unfinished"), "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    _add_vocabulary(writer, json.loads((checkpoint / "tokenizer.json").read_bytes()))
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in (item for part in checkpoint.glob("model*.safetensors") for item in load_file(part).items()):
        if count := heads.get(name.split(".")[-2]):
            # transformers turns a head's two halves against each other, and llama.cpp its neighbouring pairs.
            halves = np.split(tensor.reshape(count, -1, tensor.shape[1]), 2, axis=1)
            tensor = np.stack(halves, axis=2).reshape(tensor.shape)
        stored_type = matrix_type if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        stored = gguf.quantize(tensor.astype(np.float32), stored_type)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(target)


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: dict) -> None:
    """Only its grammars read it: the benchmark passes token ids."""
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    pieces = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(pieces)
    writer.add_token_types([gguf.TokenType.CONTROL if piece in added else gguf.TokenType.NORMAL for piece in pieces])
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
