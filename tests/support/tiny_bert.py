"""A BERT of one layer and random weights, which embeds or, given labels, classifies."""

from pathlib import Path

import numpy as np

from ovbatch_worker.models.architectures.weights import write_tensors
from tests.support.tiny_models import VOCABULARY_SIZE, WIDTH, byte_tokenizer, write_json

_POSITIONS = 120  # not a multiple of 16, to which a GPU's batches are padded


def tiny_bert(folder: Path, *, labels: int = 0, vocabulary_size: int = VOCABULARY_SIZE) -> Path:
    layer = "encoder.layer.0"
    tables = {"word": vocabulary_size, "position": _POSITIONS, "token_type": 2}
    products = [f"attention.self.{name}" for name in ("query", "key", "value")]
    products += [f"{name}.dense" for name in ("attention.output", "intermediate", "output")]
    outputs = {f"bert.{layer}.{name}": WIDTH for name in products}
    if labels:
        outputs |= {"bert.pooler.dense": WIDTH, "classifier": labels}

    def random(*shape: int) -> np.ndarray:
        return generator.standard_normal(shape, np.float32) / np.float32(WIDTH**0.5)

    generator = np.random.default_rng(0)
    tensors = {f"bert.embeddings.{name}_embeddings.weight": random(rows, WIDTH) for name, rows in tables.items()}
    for name, rows in outputs.items():
        tensors |= {f"{name}.weight": random(rows, WIDTH), f"{name}.bias": random(rows)}
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        tensors |= {f"bert.{name}.LayerNorm.weight": 1 + random(WIDTH), f"bert.{name}.LayerNorm.bias": random(WIDTH)}

    config = {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification" if labels else "BertModel"],
        "vocab_size": vocabulary_size,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": _POSITIONS,
    }
    write_json(folder / "config.json", config | ({"num_labels": labels} if labels else {}))
    write_tensors(folder / "model.safetensors", tensors)
    byte_tokenizer().save_pretrained(folder)
    if not labels:
        modules = {"": "Transformer", "1_Pooling": "Pooling"}
        listed = [{"path": path, "type": f"sentence_transformers.models.{name}"} for path, name in modules.items()]
        write_json(folder / "modules.json", listed)
        write_json(folder / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    return folder
