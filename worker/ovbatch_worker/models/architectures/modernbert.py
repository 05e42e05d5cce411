"""Builds the graph of ModernBERT, an encoder with RoPE whose layers mostly see only the tokens nearby."""

import openvino.opset15 as op

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.builder import Builder
from ovbatch_worker.models.architectures.layers import Config, Node, integers, real
from ovbatch_worker.models.architectures.pooling import pooled
from ovbatch_worker.models.architectures.rope import RotaryEmbedding
from ovbatch_worker.models.architectures.weights import Unsupported
from ovbatch_worker.models.prepared import Kind


class ModernBert(Builder):
    prefix = "model."

    def __init__(self, config: Config, kind: Kind) -> None:
        super().__init__(config, kind)
        if kind == "language":
            raise Unsupported("BERT as a decoder")
        if config.classifier_pooling not in ("cls", "mean"):
            raise Unsupported(f"a classifier that pools by {config.classifier_pooling}")
        self.activation = layers.activation(config.hidden_activation)
        self.head_activation = layers.activation(config.classifier_activation)
        self.head_size = config.hidden_size // config.num_attention_heads
        positions = op.unsqueeze(layers.token_indices(self.tokens), integers(0))
        reaches = {"full_attention": None, "sliding_attention": config.local_attention // 2}
        self.masks = {each: layers.bidirectional_mask(self.attention_mask, reach) for each, reach in reaches.items()}
        self.ropes = {
            each: RotaryEmbedding(config, positions, self.head_size, layer_type=each)
            for each in set(config.layer_types)
        }

    def hidden_states(self, body: str) -> Node:
        words = layers.token_table(self.config, self.weights, f"{body}embeddings.tok_embeddings.weight")
        x = self.norm(layers.look_up(words, self.tokens), f"{body}embeddings.norm")
        for index, layer_type in enumerate(self.config.layer_types):
            name = f"{body}layers.{index}"
            x = op.add(x, self.attention(self.norm(x, f"{name}.attn_norm") if index else x, f"{name}.attn", layer_type))
            gate, up = self.linear_halves(self.norm(x, f"{name}.mlp_norm"), f"{name}.mlp.Wi")
            x = op.add(x, self.linear(op.multiply(self.activation(gate), up), f"{name}.mlp.Wo"))
        return self.norm(x, f"{body}final_norm")

    def logits(self, states: Node) -> Node:
        x = pooled(states, op.convert(self.attention_mask, "f32"), self.config.classifier_pooling)
        return self.linear(self.norm(self.head_activation(self.linear(x, "head.dense")), "head.norm"), "classifier")

    def attention(self, x: Node, name: str, layer_type: str) -> Node:
        heads, width, rope = self.config.num_attention_heads, self.config.hidden_size, self.ropes[layer_type]
        parts = layers.split(self.linear(x, f"{name}.Wqkv"), width, width, width)
        query, key, value = (layers.heads_first(layers.split_heads(part, heads, self.head_size)) for part in parts)
        attended = op.scaled_dot_product_attention(
            rope.apply(query), rope.apply(key), value, self.masks[layer_type], real(self.head_size**-0.5)
        )
        return self.linear(layers.merge_heads(attended, width), f"{name}.Wo")

    def norm(self, x: Node, name: str) -> Node:
        return layers.layer_norm(x, self.weights, name, self.config.norm_eps, bias=self.config.norm_bias)
