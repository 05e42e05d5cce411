"""Builds the graphs of Llama and of the decoders that differ little from it: Mistral, Qwen, SmolLM, Phi and Gemma."""

import openvino.opset15 as op

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.decoder import Decoder, sliding_window
from ovbatch_worker.models.architectures.layers import Config, Node, real
from ovbatch_worker.models.architectures.rope import RotaryEmbedding
from ovbatch_worker.models.architectures.weights import Unsupported, as_float32
from ovbatch_worker.models.prepared import Kind


class Llama(Decoder):
    prefix = "model."
    activation_key = "hidden_act"
    projection_names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    normalises_heads = False

    def __init__(self, config: Config, kind: Kind) -> None:
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        super().__init__(config, kind, kv_heads=config.num_key_value_heads, head_size=head_size)
        self.activation = layers.activation(getattr(config, self.activation_key))
        self.scale = head_size**-0.5
        self.ropes = self.layer_ropes()

    def layer_ropes(self) -> list[RotaryEmbedding | None]:
        rope = RotaryEmbedding(self.config, self.positions, self.head_size)
        return [rope for _ in range(self.config.num_hidden_layers)]

    def hidden_states(self, body: str) -> Node:
        x = self.embed(body)
        for index in range(self.config.num_hidden_layers):
            x = self.layer(x, f"{body}layers.{index}", index)
        return self.norm(x, f"{body}norm")

    def layer(self, x: Node, name: str, index: int) -> Node:
        x = op.add(x, self.attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", index))
        return op.add(x, self.feed_forward(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp"))

    def attention(self, x: Node, name: str, index: int) -> Node:
        query, key, value = self.split_heads(self.linear(x, *(f"{name}.{part}" for part in self.projection_names)))
        if self.normalises_heads:
            query, key = self.norm(query, f"{name}.q_norm"), self.norm(key, f"{name}.k_norm")
        query, key, value = map(layers.heads_first, (query, key, value))
        if rope := self.ropes[index]:
            query, key = rope.apply(query), rope.apply(key)
        return self.linear(self.attend(index, query, key, value, self.scale), f"{name}.o_proj")

    def feed_forward(self, x: Node, name: str) -> Node:
        gate, up = self.gate_and_up(x, name)
        return self.linear(op.multiply(self.activation(gate), up), f"{name}.down_proj")

    def gate_and_up(self, x: Node, name: str) -> list[Node]:
        # Fused into one product they would have to be copied apart, which costs more than it saves.
        return [self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")]

    def norm(self, x: Node, name: str) -> Node:
        return layers.rms_norm(x, self.weights.read(f"{name}.weight"), self.config.rms_norm_eps)


class Mistral(Llama):
    def window(self, layer: int) -> int | None:
        return sliding_window(self.config)


class Qwen2(Llama):
    def window(self, layer: int) -> int | None:
        return sliding_window(self.config) if self.config.layer_types[layer] == "sliding_attention" else None


class Qwen3(Qwen2):
    normalises_heads = True


class SmolLM3(Qwen2):
    def layer_ropes(self) -> list[RotaryEmbedding | None]:
        # Despite its name, the list holds 1 for the layers that do use RoPE.
        return [rope if self.config.no_rope_layers[index] else None for index, rope in enumerate(super().layer_ropes())]


class Phi3(Mistral):
    projection_names = ("qkv_proj",)

    def layer_ropes(self) -> list[RotaryEmbedding | None]:
        # Only a language model's context is cut to where longrope's short factors hold.
        is_cut = self.kind == "language"
        rope = RotaryEmbedding(self.config, self.positions, self.head_size, may_be_partial=True, may_be_longrope=is_cut)
        return [rope for _ in range(self.config.num_hidden_layers)]

    def gate_and_up(self, x: Node, name: str) -> list[Node]:
        return self.linear_halves(x, f"{name}.gate_up_proj")


class Gemma3(Qwen3):
    activation_key = "hidden_activation"

    def __init__(self, config: Config, kind: Kind) -> None:
        super().__init__(config, kind)
        if config.attn_logit_softcapping:
            raise Unsupported("a cap on attention scores")
        if config.use_bidirectional_attention and kind == "language":
            raise Unsupported("attention in both directions")
        self.scale = config.query_pre_attn_scalar**-0.5

    def layer_ropes(self) -> list[RotaryEmbedding | None]:
        types = self.config.layer_types
        ropes = {
            each: RotaryEmbedding(self.config, self.positions, self.head_size, layer_type=each) for each in set(types)
        }
        return [ropes[each] for each in types]

    def mask(self, window: int | None) -> Node:
        if self.config.use_bidirectional_attention:
            return layers.bidirectional_mask(self.attention_mask, window and window - 1)
        return super().mask(window)

    def embed(self, body: str) -> Node:
        return op.multiply(super().embed(body), real(self.config.hidden_size**0.5))

    def layer(self, x: Node, name: str, index: int) -> Node:
        attended = self.attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", index)
        x = op.add(x, self.norm(attended, f"{name}.post_attention_layernorm"))
        change = self.feed_forward(self.norm(x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
        return op.add(x, self.norm(change, f"{name}.post_feedforward_layernorm"))

    def logits(self, states: Node) -> Node:
        logits = super().logits(states)
        if self.kind == "language" and (cap := self.config.final_logit_softcapping):
            return op.multiply(op.tanh(op.divide(logits, real(cap))), real(cap))
        return logits

    def norm(self, x: Node, name: str) -> Node:
        return layers.rms_norm(x, 1 + as_float32(self.weights.read(f"{name}.weight")), self.config.rms_norm_eps)
