"""Builds the graph of GPT-2."""

import openvino as ov
import openvino.opset15 as op

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.decoder import Decoder
from ovbatch_worker.models.architectures.layers import Config, Node
from ovbatch_worker.models.architectures.weights import Unsupported, Weights
from ovbatch_worker.models.prepared import Kind


def build(config: Config, weights: Weights, kind: Kind) -> ov.Model:
    if config.add_cross_attention:
        raise Unsupported("cross-attention")
    body = weights.prefix("transformer.")
    heads, width = config.n_head, config.n_embd
    head_size = width // heads
    activation = layers.activation(config.activation_function)
    decoder = Decoder(kind, heads=heads, kv_heads=heads, head_size=head_size)

    def linear(x: Node, name: str) -> Node:
        return layers.linear(x, weights, name, bias=True, transposed=True)

    def norm(x: Node, name: str) -> Node:
        return layers.layer_norm(x, weights, name, config.layer_norm_epsilon)

    def attention(x: Node, name: str, index: int) -> Node:
        parts = layers.split(linear(x, f"{name}.c_attn"), width, width, width)
        query, key, value = (layers.heads_first(layers.split_heads(part, heads, head_size)) for part in parts)
        scale = head_size**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        return linear(decoder.attend(index, query, key, value, scale), f"{name}.c_proj")

    def feed_forward(x: Node, name: str) -> Node:
        return linear(activation(linear(x, f"{name}.c_fc")), f"{name}.c_proj")

    embeddings = layers.token_table(config, weights, f"{body}wte.weight")
    positions = layers.matrix(weights.read(f"{body}wpe.weight"))
    x = op.add(layers.look_up(embeddings, decoder.tokens), layers.look_up(positions, decoder.positions))
    for index in range(config.n_layer):
        name = f"{body}h.{index}"
        x = op.add(x, attention(norm(x, f"{name}.ln_1"), f"{name}.attn", index))
        x = op.add(x, feed_forward(norm(x, f"{name}.ln_2"), f"{name}.mlp"))
    return decoder.finish(norm(x, f"{body}ln_f"), config, weights, embeddings)
