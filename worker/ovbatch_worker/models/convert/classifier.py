"""Reads what a classifier's logits mean, and gives every classifier's graph the same inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset15 as op

from ovbatch_core.constants import Activation
from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.layers import Config, integer
from ovbatch_worker.models.architectures.pooling import rewire
from ovbatch_worker.models.convert.sentence_transformers import read_cross_encoder_config
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.sources.files import read_json

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_ACTIVATIONS: dict[str, Activation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": "softmax"}


@dataclass(frozen=True)
class ClassifierConfig:
    labels: tuple[str, ...]
    activation: Activation
    pair_activation: Activation
    max_length: int | None
    lower_case: bool


def read_classifier_config(name: str, config: Config, source: Path, warn: Callable[[str], None]) -> ClassifierConfig:
    if sorted(config.id2label) != list(range(config.num_labels)):
        raise ModelError(f"the id2label of {name} does not count from 0 to {config.num_labels - 1}; mend config.json")
    saved = read_cross_encoder_config(source, warn)
    return ClassifierConfig(
        labels=tuple(str(label) for _, label in sorted(config.id2label.items())),
        activation=_activation(config),
        pair_activation=_pair_activation(name, config, saved.activation),
        max_length=saved.max_length,
        lower_case=saved.lower_case,
    )


def with_reranker_settings(model: PreparedModel, name: str, source: Path) -> PreparedModel:
    """For a language model that sentence-transformers saved as a reranker."""
    saved = read_json(source / "config_sentence_transformers.json", missing_ok=True)
    return replace(
        model,
        pair_activation=_named_activation(name, saved["activation_fn"]) if saved.get("activation_fn") else "sigmoid",
        default_prompt=(saved.get("prompts") or {}).get(saved.get("default_prompt_name"), ""),
    )


def _activation(config: Config) -> Activation:
    if config.problem_type == "regression":
        return "identity"
    return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"


def _pair_activation(name: str, config: Config, saved: str | None) -> Activation:
    """Each version of sentence-transformers has kept it in another place, and the newest place counts."""
    oldest = getattr(config, "sbert_ce_default_activation_function", None)
    path = saved or getattr(config, "sentence_transformers", {}).get("activation_fn", oldest)
    if not path:
        return "sigmoid" if config.num_labels == 1 else "identity"
    return _named_activation(name, path)


def _named_activation(name: str, path: str) -> Activation:
    if not path.startswith("torch.") or (function := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise ModelError(f"{name} ends in the activation {path}; use a model with one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[function]


def with_classifier_inputs(body: ov.Model, config: Config, *, has_segments: bool) -> ov.Model:
    """From all three inputs, padded on the right with any token, to `logits` of shape [batch, labels].

    Without `has_segments` the tokenizer hands transformers no segments, so the model sees only the first.
    """
    tokens, attention_mask, segments = inputs = [layers.token_input(name) for name in _INPUTS]
    if (padding := getattr(config, "pad_token_id", None)) is not None and 0 <= padding < config.vocab_size:
        # An exported decoder finds a text's end by its padding token, and not by the mask.
        tokens = op.select(op.equal(attention_mask, integer(0)), integer(padding), tokens)
    logits = rewire(body, "text-classification", ["logits"], tokens, attention_mask, segments if has_segments else None)
    return ov.Model([layers.named(op.convert(logits, "f32"), "logits")], inputs)


def check_padding(name: str, graph: ov.Model) -> None:
    """Refuses an exported graph whose answer for a text would depend on the longer texts in its batch."""
    compiled = ov.Core().compile_model(
        graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
    )
    tokens = np.arange(10, 22)[None]
    inputs = [tokens, (tokens < 17).astype(np.int64), np.zeros_like(tokens)]
    alone, padded = compiled([each[:, :7] for each in inputs])[0], compiled(inputs)[0]
    if not np.allclose(alone, padded, rtol=0.01, atol=0.01):
        raise ModelError(
            f"{name} answers differently when a text is padded on the right; "
            "if it is a decoder, set pad_token_id in its config.json, or else use another model"
        )
