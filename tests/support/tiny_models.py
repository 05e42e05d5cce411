"""Tiny models and tokenizers that are made without PyTorch."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as op
import tokenizers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.weights import Array, Weights, checkpoint_files, write_tensors
from ovbatch_worker.models.prepared import GRAPH_FILE, PreparedModel
from tests.support.random_llama import LLAMA_1B, write_llama

VOCABULARY_SIZE = 320
WIDTH = 32
TINY_LLAMA = LLAMA_1B | {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
    "rope_scaling": None,
    "eos_token_id": 1,
}


def byte_tokenizer(**options: Any) -> Any:
    """Byte-level BPE, as in GPT-2 and Llama 3."""
    pieces = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġt", "he"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "t"), ("h", "e")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokens, **options)


def sentencepiece_tokenizer() -> Any:
    """SentencePiece's BPE with a fallback to bytes, as in Llama 2 and Mistral."""
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces = ["<s>", "</s>", "<unk>", *fallback, *"▁abcdefghijklmnopqrstuvwxyz", "▁t", "he"]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    return LlamaTokenizer(vocab=vocabulary, merges=[("▁", "t"), ("h", "e")], add_bos_token=True)


def tiny_llama(folder: Path, *, seed: int = 0, tokenizer: Any = None, **changes: Any) -> Path:
    write_llama(folder, TINY_LLAMA | changes, seed=seed)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder


def tiny_chat_model(folder: Path, **changes: Any) -> Path:
    """It has what every kind of row needs: a chat template, room for tools, and a reranker's tokens."""
    tokenizer = byte_tokenizer(chat_template="{% for message in messages %}{{ message.content }}\n{% endfor %}")
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "yes", "no"])
    return tiny_llama(folder, tokenizer=tokenizer, max_position_embeddings=2304, **changes)


def tiny_embedder(folder: Path, *, seed: int = 0) -> Path:
    """Its hidden states are a random table's rows."""
    ids, mask = map(layers.token_input, ("input_ids", "attention_mask"))
    table = np.random.default_rng(seed).standard_normal((VOCABULARY_SIZE, 8), np.float32)
    graph = ov.Model([layers.named(op.gather(op.constant(table), ids, 0), "last_hidden_state")], [ids, mask])
    config = {"model_type": "bert", "architectures": ["BertModel"], "vocab_size": VOCABULARY_SIZE}
    write_json(folder / "config.json", config | {"max_position_embeddings": 128})
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    write_json(
        folder / "modules.json", [*modules, {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    )
    write_json(folder / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "query: "}})
    ov.save_model(graph, folder / "openvino_model.xml", compress_to_fp16=False)
    byte_tokenizer().save_pretrained(folder)
    return folder


def tiny_classifier(folder: Path, labels: int, *, lead: float = 1, noise: float = 0, **changes: Any) -> Path:
    """Its logits are the mean of a random table's rows. The first label is ahead by about `lead`."""
    ids, mask = map(layers.token_input, ("input_ids", "attention_mask"))
    table = np.random.default_rng(0).standard_normal((VOCABULARY_SIZE, labels), np.float32)
    table += noise * np.random.default_rng(1).standard_normal(table.shape, np.float32)
    table[:, 0] += lead
    weights = op.unsqueeze(op.convert(mask, "f32"), 2)
    total = op.reduce_sum(op.gather(op.constant(table), ids, 0) * weights, 1)
    graph = ov.Model([layers.named(total / op.reduce_sum(weights, 1), "logits")], [ids, mask])
    config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"], "vocab_size": VOCABULARY_SIZE}
    write_json(folder / "config.json", config | {"max_position_embeddings": 400, "num_labels": labels} | changes)
    ov.save_model(graph, folder / "openvino_model.xml", compress_to_fp16=False)
    byte_tokenizer().save_pretrained(folder)
    return folder


def tensors_of(folder: Path) -> dict[str, Array]:
    weights = Weights(checkpoint_files(folder))
    return {name: weights.read(name) for name in weights.names}


def replace_weights(folder: Path, tensors: dict[str, Array]) -> Path:
    for path in folder.glob("model*"):
        path.unlink()
    write_tensors(folder / "model.safetensors", tensors)
    return folder


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def compiled(graph: ov.Model | Path) -> ov.CompiledModel:
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    return ov.compile_model(graph, "CPU", exact)


def logits(model: PreparedModel) -> Array:
    """For one fixed text."""
    tokens = np.arange(10, 50, 3)[None]
    inputs = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "position_ids": np.arange(tokens.size)[None],
        "beam_idx": np.zeros(1, np.int32),
    }
    return compiled(model.folder / GRAPH_FILE)(inputs)["logits"][0]
