"""Finds out what a model is, and its sizes, from its configuration and its graph and never from its name."""

import math
from pathlib import Path
from typing import Any

import openvino as ov
from transformers import CONFIG_MAPPING, AutoConfig

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures import architecture_of
from ovbatch_worker.models.architectures.layers import Config
from ovbatch_worker.models.convert.sentence_transformers import logit_score_folder
from ovbatch_worker.models.prepared import Kind
from ovbatch_worker.models.sources.files import read_json

# What lm-eval assumes of a model that states no length.
_DEFAULT_LENGTH = 2048


def load_config(name: str, source: Path, *, trust_remote_code: bool) -> Config:
    stated = read_json(source / "config.json")
    model_type = stated.get("model_type")
    if model_type not in CONFIG_MAPPING:
        if "auto_map" not in stated:
            raise ModelError(
                f"{name} has the model_type {model_type!r}, which transformers does not know; "
                "check its config.json, or upgrade transformers"
            )
        if not trust_remote_code:
            raise ModelError(f"{name} runs code of its own; read it, then pass --trust-remote-code")
    return AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)


def kind_of(name: str, config: Config, source: Path) -> Kind:
    architecture = (config.architectures or [""])[0]
    if not config.is_encoder_decoder and hasattr(config, "vocab_size"):
        if architecture.endswith("ForSequenceClassification"):
            return "classifier"
        if architecture.endswith("ForCausalLM") and logit_score_folder(source):
            return "language"
        if (source / "modules.json").exists() and not architecture.endswith("Classification"):
            return "embedding"
        if architecture.endswith(("ForCausalLM", "LMHeadModel")):
            return "language"
        if architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining")):
            return "embedding"
    if not architecture:
        raise ModelError(f'{name} does not say what it is; add "architectures" to its config.json')
    raise ModelError(
        f"{name} is a {architecture}; use a causal language model, a text embedding model or a sequence classifier"
    )


def end_tokens(config: Config, tokenizer: Any, source: Path) -> frozenset[int]:
    generation = read_json(source / "generation_config.json", missing_ok=True)
    stated = [generation.get("eos_token_id"), getattr(config, "eos_token_id", None), tokenizer.eos_token_id]
    tokens = [token for entry in stated for token in (entry if isinstance(entry, list) else [entry])]
    return frozenset(token for token in tokens if token is not None and 0 <= token < config.vocab_size)


def positions(config: Config) -> int:
    stated = [getattr(config, key, None) for key in ("max_position_embeddings", "max_seq_len", "seq_length")]
    count: int = next(filter(None, stated), _DEFAULT_LENGTH)
    return count - architecture_of(config.model_type).unused_positions


def kv_values_per_token(graph: ov.Model) -> int:
    return _variable_values(graph, is_recurrent=False)


def state_values(graph: ov.Model) -> int:
    return _variable_values(graph, is_recurrent=True)


def _variable_values(graph: ov.Model, *, is_recurrent: bool) -> int:
    # A cache leaves its batch and its length open, and a recurrent state only its batch.
    shapes = [variable.info.data_shape for variable in graph.get_variables()]
    shapes = [shape for shape in shapes if (sum(axis.is_dynamic for axis in shape) == 1) == is_recurrent]
    return sum(math.prod(axis.get_length() for axis in shape if axis.is_static) for shape in shapes)


def parameter_count(graph: ov.Model) -> int:
    constants = [node for node in graph.get_ops() if node.get_type_name() == "Constant"]
    return sum(math.prod(node.shape) for node in constants if len(node.shape) > 1)
