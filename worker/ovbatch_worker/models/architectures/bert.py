"""Builds the graphs of BERT and of the encoders that differ little from it: RoBERTa, MPNet and DistilBERT."""

import numpy as np
import openvino.opset15 as op

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.builder import Builder
from ovbatch_worker.models.architectures.layers import Config, Node, integer, integers, real
from ovbatch_worker.models.architectures.weights import Unsupported, as_float32
from ovbatch_worker.models.prepared import Kind


class Bert(Builder):
    prefix = "bert."
    has_segments = True
    activation_key = "hidden_act"
    layer_name = "encoder.layer"
    attention_names = ("attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense")
    feed_forward_names = ("intermediate.dense", "output.dense")
    norm_names = ("attention.output.LayerNorm", "output.LayerNorm")

    def __init__(self, config: Config, kind: Kind) -> None:
        super().__init__(config, kind)
        if kind == "language" or getattr(config, "is_decoder", False):
            raise Unsupported("BERT as a decoder")
        if getattr(config, "position_embedding_type", "absolute") != "absolute":
            raise Unsupported(f"position embeddings of type {config.position_embedding_type}")
        self.activation = layers.activation(getattr(config, self.activation_key))

    def hidden_states(self, body: str) -> Node:
        x, mask = self.embed(f"{body}embeddings"), self.mask(body)
        for index in range(self.config.num_hidden_layers):
            name, context = f"{body}{self.layer_name}.{index}", x
            if self.kind == "classifier" and index == self.config.num_hidden_layers - 1:
                # The head reads only the first token, so most of the last layer's work can be left out.
                x, mask = layers.sliced(x, 0, 1, axis=1), layers.sliced(mask, 0, 1, axis=2)
            up, down = (f"{name}.{part}" for part in self.feed_forward_names)
            x = self.norm(op.add(self.attention(x, context, mask, name), x), f"{name}.{self.norm_names[0]}")
            x = op.add(self.linear(self.activation(self.linear(x, up)), down), x)
            x = self.norm(x, f"{name}.{self.norm_names[1]}")
        return x

    def logits(self, states: Node) -> Node:
        return self.head(op.gather(states, integer(0), integer(1)))

    def head(self, first: Node) -> Node:
        return self.linear(op.tanh(self.linear(first, "bert.pooler.dense")), "classifier")

    def embed(self, name: str) -> Node:
        words = layers.token_table(self.config, self.weights, f"{name}.word_embeddings.weight")
        x = layers.look_up(words, self.tokens)
        positions = as_float32(self.weights.read(f"{name}.position_embeddings.weight"))
        if self.has_segments:
            segments = as_float32(self.weights.read(f"{name}.token_type_embeddings.weight"))
            if self.kind == "classifier":
                self.inputs.append(types := layers.token_input("token_type_ids"))
                x = op.add(x, layers.look_up(real(segments), types))
            else:
                # A text to embed is all of the first segment, so that segment's vector is part of every position's.
                positions = positions + segments[0]
        return self.norm(op.add(x, layers.look_up(real(positions), self.positions())), f"{name}.LayerNorm")

    def positions(self) -> Node:
        return layers.token_indices(self.tokens)

    def mask(self, body: str) -> Node:
        return layers.bidirectional_mask(self.attention_mask)

    def attention(self, x: Node, context: Node, mask: Node, name: str) -> Node:
        heads, width = self.config.num_attention_heads, self.config.hidden_size
        *projections, output = (f"{name}.{part}" for part in self.attention_names)
        query, key, value = (
            layers.heads_first(layers.split_heads(self.linear(source, projection), heads, width // heads))
            for source, projection in zip((x, context, context), projections, strict=True)
        )
        attended = op.scaled_dot_product_attention(query, key, value, mask, real((width // heads) ** -0.5))
        return self.linear(layers.merge_heads(attended, width), output)

    def norm(self, x: Node, name: str) -> Node:
        return layers.layer_norm(x, self.weights, name, self.config.layer_norm_eps)


class Roberta(Bert):
    prefix = "roberta."

    def __init__(self, config: Config, kind: Kind) -> None:
        super().__init__(config, kind)
        if config.pad_token_id != 1:
            raise Unsupported(f"positions that start after a pad_token_id of {config.pad_token_id}")

    def positions(self) -> Node:
        """From 2 on. The padding token always has position 1, even where a text spells it out."""
        counts = op.convert(op.not_equal(self.tokens, integer(1)), "i64")
        return op.add(op.multiply(op.cum_sum(counts, integer(1)), counts), integer(1))

    def head(self, first: Node) -> Node:
        return self.linear(op.tanh(self.linear(first, "classifier.dense")), "classifier.out_proj")


class MPNet(Roberta):
    prefix = "mpnet."
    has_segments = False
    attention_names = ("attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o")
    norm_names = ("attention.LayerNorm", "output.LayerNorm")

    def mask(self, body: str) -> Node:
        """Adds a learned bias for each head and distance. transformers fixes the buckets, whatever the config says."""
        farthest, exact, each_way = 128, 8, 16
        offsets = np.arange(-farthest, farthest + 1)
        # Near tokens have a bucket each, and the others share buckets that double in width every second time.
        shared = exact + np.floor(np.log2(np.maximum(offsets**2, 1) / exact**2)).astype(int)
        buckets = np.where(abs(offsets) < exact, abs(offsets), np.minimum(shared, each_way - 1))
        table = as_float32(self.weights.read(f"{body}encoder.relative_attention_bias.weight"))
        by_offset = real(np.ascontiguousarray(table[buckets + each_way * (offsets > 0)].T))
        places = op.add(op.clamp(layers.token_offsets(self.tokens), -farthest, farthest), integer(farthest))
        return op.add(super().mask(body), op.unsqueeze(op.gather(by_offset, places, integer(1)), integers(0)))


class DistilBert(Bert):
    prefix = "distilbert."
    has_segments = False
    activation_key = "activation"
    layer_name = "transformer.layer"
    attention_names = ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin")
    feed_forward_names = ("ffn.lin1", "ffn.lin2")
    norm_names = ("sa_layer_norm", "output_layer_norm")

    def head(self, first: Node) -> Node:
        return self.linear(op.relu(self.linear(first, "pre_classifier")), "classifier")

    def norm(self, x: Node, name: str) -> Node:
        return layers.layer_norm(x, self.weights, name, 1e-12)
