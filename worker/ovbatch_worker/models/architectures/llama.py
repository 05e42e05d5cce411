"""Builds the graph of the Llama family: Llama 2 and 3, Mistral, Qwen2, Qwen3 and SmolLM."""

import openvino as ov
import openvino.opset15 as op

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.decoder import Decoder, sliding_window
from ovbatch_worker.models.architectures.layers import Config, Node
from ovbatch_worker.models.architectures.weights import Unsupported, Weights
from ovbatch_worker.models.prepared import Kind


def build(
    config: Config, weights: Weights, kind: Kind, *, qk_norm: bool = False, has_nope_layers: bool = False
) -> ov.Model:
    """`qk_norm` normalises each head's queries and keys. NoPE layers are those without RoPE."""
    if window := sliding_window(config):
        raise Unsupported(f"a sliding window of {window:,} tokens")
    body = weights.prefix("model.")
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    activation = layers.activation(config.hidden_act)
    decoder = Decoder(kind, heads=heads, kv_heads=kv_heads, head_size=head_size)
    rope = layers.RotaryEmbedding(decoder.positions, head_size, config.rope_parameters)

    def linear(x: Node, *names: str) -> Node:
        return layers.linear(x, weights, *names, bias=f"{names[0]}.bias" in weights.names)

    def norm(x: Node, name: str) -> Node:
        return layers.rms_norm(x, weights.read(f"{name}.weight"), config.rms_norm_eps)

    def attention(x: Node, name: str, index: int) -> Node:
        counts = (heads, kv_heads, kv_heads)
        fused = linear(x, f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj")
        parts = zip(layers.split(fused, *(count * head_size for count in counts)), counts, strict=True)
        query, key, value = (layers.split_heads(part, count, head_size) for part, count in parts)
        if qk_norm:
            query, key = norm(query, f"{name}.q_norm"), norm(key, f"{name}.k_norm")
        query, key, value = map(layers.heads_first, (query, key, value))
        # Despite its name, the list holds 1 for the layers that do use RoPE.
        if not has_nope_layers or config.no_rope_layers[index]:
            query, key = rope.apply(query), rope.apply(key)
        return linear(decoder.attend(index, query, key, value, head_size**-0.5), f"{name}.o_proj")

    def feed_forward(x: Node, name: str) -> Node:
        # Fused into one product they would have to be copied apart, which costs more than it saves.
        gate, up = linear(x, f"{name}.gate_proj"), linear(x, f"{name}.up_proj")
        return linear(op.multiply(activation(gate), up), f"{name}.down_proj")

    embeddings = layers.token_table(config, weights, f"{body}embed_tokens.weight")
    x = layers.look_up(embeddings, decoder.tokens)
    for index in range(config.num_hidden_layers):
        name = f"{body}layers.{index}"
        x = op.add(x, attention(norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", index))
        x = op.add(x, feed_forward(norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp"))
    return decoder.finish(norm(x, f"{body}norm"), config, weights, embeddings)
