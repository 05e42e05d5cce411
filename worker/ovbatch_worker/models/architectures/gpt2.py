"""Builds the graph of GPT-2."""

import openvino.opset15 as op

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.decoder import Decoder
from ovbatch_worker.models.architectures.layers import Config, Node
from ovbatch_worker.models.architectures.weights import Unsupported
from ovbatch_worker.models.prepared import Kind


class Gpt2(Decoder):
    prefix = "transformer."
    table_name = "wte"

    def __init__(self, config: Config, kind: Kind) -> None:
        super().__init__(config, kind, kv_heads=config.n_head, head_size=config.n_embd // config.n_head)
        if config.add_cross_attention:
            raise Unsupported("cross-attention")
        self.activation = layers.activation(config.activation_function)

    def hidden_states(self, body: str) -> Node:
        positions = layers.matrix(self.weights.read(f"{body}wpe.weight"))
        x = op.add(self.embed(body), layers.look_up(positions, self.positions))
        for index in range(self.config.n_layer):
            name = f"{body}h.{index}"
            x = op.add(x, self.attention(self.norm(x, f"{name}.ln_1"), f"{name}.attn", index))
            inner = self.activation(self.transposed_linear(self.norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc"))
            x = op.add(x, self.transposed_linear(inner, f"{name}.mlp.c_proj"))
        return self.norm(x, f"{body}ln_f")

    def attention(self, x: Node, name: str, index: int) -> Node:
        query, key, value = map(layers.heads_first, self.split_heads(self.transposed_linear(x, f"{name}.c_attn")))
        scale = self.head_size**-0.5 if self.config.scale_attn_weights else 1.0
        if self.config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        return self.transposed_linear(self.attend(index, query, key, value, scale), f"{name}.c_proj")

    def transposed_linear(self, x: Node, name: str) -> Node:
        return layers.linear(x, self.weights, name, bias=True, transposed=True)

    def norm(self, x: Node, name: str) -> Node:
        return layers.layer_norm(x, self.weights, name, self.config.layer_norm_epsilon)
