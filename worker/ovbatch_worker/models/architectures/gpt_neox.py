"""Builds the graph of GPT-NeoX, which is also Pythia's."""

import openvino.opset15 as op

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.decoder import Decoder
from ovbatch_worker.models.architectures.layers import Config, Node
from ovbatch_worker.models.architectures.rope import RotaryEmbedding
from ovbatch_worker.models.prepared import Kind


class GptNeoX(Decoder):
    prefix = "gpt_neox."
    table_name = "embed_in"
    head_name = "embed_out"

    def __init__(self, config: Config, kind: Kind) -> None:
        heads = config.num_attention_heads
        super().__init__(config, kind, kv_heads=heads, head_size=config.hidden_size // heads)
        self.activation = layers.activation(config.hidden_act)
        self.rope = RotaryEmbedding(config, self.positions, self.head_size, may_be_partial=True)

    def hidden_states(self, body: str) -> Node:
        x = self.embed(body)
        for index in range(self.config.num_hidden_layers):
            name = f"{body}layers.{index}"
            attended = op.add(x, self.attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.attention", index))
            x = self.norm(x if self.config.use_parallel_residual else attended, f"{name}.post_attention_layernorm")
            x = self.activation(self.linear(x, f"{name}.mlp.dense_h_to_4h"))
            x = op.add(attended, self.linear(x, f"{name}.mlp.dense_4h_to_h"))
        return self.norm(x, f"{body}final_layer_norm")

    def attention(self, x: Node, name: str, index: int) -> Node:
        size = self.head_size
        # Each head's query, key and value lie side by side.
        fused = layers.split_heads(self.linear(x, f"{name}.query_key_value"), self.heads, 3 * size)
        query, key, value = map(layers.heads_first, layers.split(fused, size, size, size))
        attended = self.attend(index, self.rope.apply(query), self.rope.apply(key), value, size**-0.5)
        return self.linear(attended, f"{name}.dense")

    def norm(self, x: Node, name: str) -> Node:
        return layers.layer_norm(x, self.weights, name, self.config.layer_norm_eps)
