"""Writes a Llama checkpoint as llama.cpp's model file, with no vocabulary: the benchmark passes token ids."""

import json
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file


def write_gguf(checkpoint: Path, target: Path, *, is_half: bool) -> None:
    config = json.loads((checkpoint / "config.json").read_bytes())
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
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # transformers turns a head's two halves against each other, and llama.cpp its neighbouring pairs.
            halves = np.split(tensor.reshape(count, -1, tensor.shape[1]), 2, axis=1)
            tensor = np.stack(halves, axis=2).reshape(tensor.shape)
        stored_as = names.get_name(name, try_suffixes=[".weight"])
        if is_half and tensor.ndim == 2:
            bits = tensor.astype(ml_dtypes.bfloat16).view(np.uint8)
            writer.add_tensor(stored_as, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(stored_as, tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(target)
