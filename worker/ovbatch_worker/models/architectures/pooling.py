"""Ends an embedding model's graph in one vector for each text: pooling, dense layers and normalisation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import openvino as ov
import openvino.opset15 as op

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.layers import Node, integer, integers, real
from ovbatch_worker.models.architectures.weights import Weights

_DENSE_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "Identity": lambda x: x,
    "Tanh": op.tanh,
    "Sigmoid": op.sigmoid,
    "ReLU": layers.activation("relu"),
    "GELU": layers.activation("gelu"),
    "SiLU": layers.activation("silu"),
}


@dataclass(frozen=True)
class Dense:
    weights: Path
    bias: bool
    activation: str
    residual: bool


Step = Dense | Literal["normalize"]


def with_pooling(body: ov.Model, modes: Sequence[str], steps: Sequence[Step], dimensions: int | None) -> ov.Model:
    """From `input_ids` and `attention_mask`, padded on the right, to embeddings of shape [batch, width].

    `body` may come from any exporter, as long as it gives each token's hidden state.
    """
    tokens, attention_mask = layers.token_input("input_ids"), layers.token_input("attention_mask")
    outputs = ["last_hidden_state", "token_embeddings"]
    states = rewire(body, "feature-extraction", outputs, tokens, attention_mask, segments=None)
    mask = op.convert(attention_mask, "f32")
    x = op.concat([pooled(op.convert(states, "f32"), mask, mode) for mode in modes], 1)
    for step in steps:
        x = _dense(x, step) if isinstance(step, Dense) else op.normalize_l2(x, integers(1), 1e-24, "max")
    if dimensions:
        # sentence-transformers cuts last, and does not normalise again.
        x = layers.sliced(x, 0, dimensions, axis=1)
    return ov.Model([layers.named(x, "embedding")], [tokens, attention_mask])


def rewire(
    body: ov.Model, task: str, outputs: Sequence[str], tokens: Node, attention_mask: Node, segments: Node | None
) -> Node:
    """Feeds whichever inputs `body` has, and returns its output that has one of the names in `outputs`."""
    results = [port.node for port in body.outputs if port.get_names() & set(outputs)]
    if not results:
        raise ModelError(f"the graph has no output {outputs[0]}; export it for {task}")
    fed = {
        "input_ids": tokens,
        "attention_mask": attention_mask,
        "token_type_ids": op.broadcast(integer(0), op.shape_of(tokens)) if segments is None else segments,
        "position_ids": op.broadcast(layers.token_indices(tokens), op.shape_of(tokens)),
    }
    for port in body.inputs:
        if not (names := port.get_names() & fed.keys()):
            raise ModelError(f"the graph has the input {port.any_name}; export it for {task}")
        replacement = fed[names.pop()]
        if port.element_type != ov.Type.i64:
            replacement = op.convert(replacement, port.element_type)
        for reader in port.get_target_inputs():
            reader.replace_source_output(replacement.output(0))
    output = results[0].input_value(0)
    output.set_names(set())  # the caller may give the name to an output of its own
    return output


def pooled(states: Node, mask: Node, mode: str) -> Node:
    along_text = integers(1)

    def weighted_sum(weights: Node) -> Node:
        return op.squeeze(op.matmul(op.unsqueeze(weights, along_text), states, False, False), along_text)

    count = op.reduce_sum(mask, along_text, True)
    match mode:
        case "cls":
            return op.gather(states, integer(0), integer(1))
        case "lasttoken":
            last = op.subtract(op.reduce_sum(op.convert(mask, "i64"), along_text, False), integer(1))
            return op.gather(states, last, integer(1), batch_dims=1)
        case "max":
            is_text = op.convert(op.unsqueeze(mask, integers(2)), "boolean")
            return op.reduce_max(op.select(is_text, states, real(-np.inf)), along_text, False)
        case "weightedmean":
            ranks = op.multiply(op.cum_sum(mask, integer(1)), mask)
            return weighted_sum(op.divide(ranks, op.reduce_sum(ranks, along_text, True)))
        case "mean_sqrt_len_tokens":
            return weighted_sum(op.divide(mask, op.sqrt(count)))
        case _:
            return weighted_sum(op.divide(mask, count))


def _dense(x: Node, step: Dense) -> Node:
    if step.activation not in _DENSE_ACTIVATIONS:
        known = ", ".join(_DENSE_ACTIVATIONS)
        raise ModelError(f"a dense layer of the model ends in {step.activation}; use one of {known}")
    weights = Weights([step.weights])
    result = _DENSE_ACTIVATIONS[step.activation](layers.linear(x, weights, "linear", bias=step.bias))
    if not step.residual:
        return result
    is_projected = "residual.weight" in weights.names
    return op.add(result, layers.linear(x, weights, "residual", bias=False) if is_projected else x)
