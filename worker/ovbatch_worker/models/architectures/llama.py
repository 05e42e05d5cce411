"""Builds the graph of the Llama family: Llama 2 and 3, Mistral, Qwen2, Qwen3 and SmolLM."""

import openvino as ov
import openvino.opset15 as op

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.decoder import Decoder
from ovbatch_worker.models.architectures.layers import Config, Node
from ovbatch_worker.models.architectures.rotary import Rotary
from ovbatch_worker.models.architectures.weights import Unsupported, Weights
from ovbatch_worker.models.convert.paged_attention import sliding_window
from ovbatch_worker.models.prepared import Kind

FAMILY = ("llama", "mistral", "qwen2", "qwen3", "smollm3")


def build(config: Config, weights: Weights, kind: Kind) -> ov.Model:
    if window := sliding_window(config):
        raise Unsupported(f"a sliding window of {window:,} tokens")
    return _Llama(config, weights, kind).graph()


class _Llama:
    def __init__(self, config: Config, weights: Weights, kind: Kind) -> None:
        self.config, self.weights = config, weights
        self.body = weights.prefix("model.")
        self.heads = config.num_attention_heads
        self.kv_heads = config.num_key_value_heads
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // self.heads
        self.activation = layers.activation(config.hidden_act)
        self.decoder = Decoder(kind, heads=self.heads, kv_heads=self.kv_heads, head_size=self.head_size)
        self.rotary = Rotary(self.decoder.positions, self.head_size, config.rope_parameters)

    def graph(self) -> ov.Model:
        embeddings = layers.token_table(self.config, self.weights, f"{self.body}embed_tokens.weight")
        x = layers.look_up(embeddings, self.decoder.tokens)
        for index in range(self.config.num_hidden_layers):
            name = f"{self.body}layers.{index}"
            x = op.add(x, self.attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", index))
            x = op.add(x, self.feed_forward(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp"))
        x = self.norm(x, f"{self.body}norm")
        if not self.decoder.generates:
            return self.decoder.without_head(x)
        return self.decoder.with_head(x, layers.output_head(self.config, self.weights, embeddings))

    def attention(self, x: Node, name: str, index: int) -> Node:
        counts = (self.heads, self.kv_heads, self.kv_heads)
        together = self.linear(x, f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj")
        parts = layers.split(together, *(count * self.head_size for count in counts))
        query, key, value = (
            layers.split_heads(part, count, self.head_size) for part, count in zip(parts, counts, strict=True)
        )
        if self.config.model_type == "qwen3":
            query, key = self.norm(query, f"{name}.q_norm"), self.norm(key, f"{name}.k_norm")
        query, key, value = map(layers.heads_first, (query, key, value))
        # Despite its name, SmolLM3's list holds 1 for the layers that do use RoPE.
        if self.config.model_type != "smollm3" or self.config.no_rope_layers[index]:
            query, key = self.rotary.turn(query), self.rotary.turn(key)
        attended = self.decoder.attend(index, query, key, value, self.head_size**-0.5)
        return self.linear(attended, f"{name}.o_proj")

    def feed_forward(self, x: Node, name: str) -> Node:
        # As one wide product they would have to be copied apart, which costs more than it saves.
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        return self.linear(op.multiply(self.activation(gate), up), f"{name}.down_proj")

    def linear(self, x: Node, *names: str) -> Node:
        return layers.linear(x, self.weights, *names, bias=f"{names[0]}.bias" in self.weights.names)

    def norm(self, x: Node, name: str) -> Node:
        return layers.rms_norm(x, self.weights.read(f"{name}.weight"), self.config.rms_norm_eps)
