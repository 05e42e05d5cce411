"""Builds the graph of BERT, as far as its last hidden states."""

import numpy as np
import openvino as ov
import openvino.opset15 as op

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.layers import Config, Node, integer, integers, real
from ovbatch_worker.models.architectures.weights import Unsupported, Weights, as_float32
from ovbatch_worker.models.prepared import Kind

# Not minus infinity, and within float16's range, so that no arithmetic turns the mask into NaN.
_MASKED = float(np.finfo(np.float16).min)


def build(config: Config, weights: Weights, kind: Kind) -> ov.Model:
    if kind == "language" or config.is_decoder:
        raise Unsupported("BERT as a decoder")
    if getattr(config, "position_embedding_type", "absolute") != "absolute":
        raise Unsupported(f"position embeddings of type {config.position_embedding_type}")
    body = weights.prefix("bert.")
    heads, width = config.num_attention_heads, config.hidden_size
    head_size = width // heads
    activation = layers.activation(config.hidden_act)
    tokens, attention_mask = layers.token_input("input_ids"), layers.token_input("attention_mask")
    is_padding = op.equal(op.unsqueeze(attention_mask, integers(1, 2)), integer(0))
    mask = op.select(is_padding, real(_MASKED), real(0))

    def linear(x: Node, *names: str) -> Node:
        return layers.linear(x, weights, *names, bias=True)

    def norm(x: Node, name: str) -> Node:
        return layers.layer_norm(x, weights, f"{name}.LayerNorm", config.layer_norm_eps)

    def embed(name: str) -> Node:
        words = layers.token_table(config, weights, f"{name}.word_embeddings.weight")
        # A text to embed is all of the first segment, so that segment's vector is part of every position's.
        first_segment = as_float32(weights.read(f"{name}.token_type_embeddings.weight"))[0]
        positions = real(as_float32(weights.read(f"{name}.position_embeddings.weight")) + first_segment)
        x = op.add(layers.look_up(words, tokens), layers.look_up(positions, layers.token_indices(tokens)))
        return norm(x, name)

    def attention(x: Node, name: str) -> Node:
        query, key, value = (
            layers.heads_first(layers.split_heads(linear(x, f"{name}.self.{role}"), heads, head_size))
            for role in ("query", "key", "value")
        )
        attended = op.scaled_dot_product_attention(query, key, value, mask, real(head_size**-0.5))
        return linear(layers.merge_heads(attended, width), f"{name}.output.dense")

    def feed_forward(x: Node, name: str) -> Node:
        return linear(activation(linear(x, f"{name}.intermediate.dense")), f"{name}.output.dense")

    x = embed(f"{body}embeddings")
    for index in range(config.num_hidden_layers):
        name = f"{body}encoder.layer.{index}"
        x = norm(op.add(attention(x, f"{name}.attention"), x), f"{name}.attention.output")
        x = norm(op.add(feed_forward(x, name), x), f"{name}.output")
    return ov.Model([layers.named(x, "last_hidden_state")], [tokens, attention_mask])
