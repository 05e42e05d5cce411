"""What all decoders share: their inputs, causal attention over a cache of keys and values, and the head."""

import numpy as np
import openvino as ov
import openvino.opset15 as op
from openvino.op.util import Variable, VariableInfo

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.builder import Builder
from ovbatch_worker.models.architectures.layers import Config, Node, integer, integers, real
from ovbatch_worker.models.prepared import Kind


def sliding_window(config: Config) -> int | None:
    """How far back a token can look, where that is less than the whole context."""
    window: int | None = getattr(config, "sliding_window", None) or getattr(config, "window_size", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    positions = getattr(config, "max_position_embeddings", None)
    return window if window and slides and (not positions or window < positions) else None


class Decoder(Builder):
    """Only a language model has a cache. Any other gets whole texts, padded on the right."""

    table_name = "embed_tokens"
    head_name = "lm_head"

    def __init__(self, config: Config, kind: Kind, *, kv_heads: int, head_size: int) -> None:
        super().__init__(config, kind)
        self.heads, self.kv_heads, self.head_size = config.num_attention_heads, kv_heads, head_size
        self._masks: dict[int | None, Node] = {}
        if kind == "language":
            self.positions = layers.token_input("position_ids")
            self._beams = layers.named(op.parameter([-1], np.int32, name="beam_idx"), "beam_idx")
            self.inputs += [self.positions, self._beams]
        else:
            self.positions = op.unsqueeze(layers.token_indices(self.tokens), integers(0))

    def embed(self, body: str) -> Node:
        self._table = layers.token_table(self.config, self.weights, f"{body}{self.table_name}.weight")
        return layers.look_up(self._table, self.tokens)

    def logits(self, states: Node) -> Node:
        if self.kind == "classifier":
            return self.linear(op.gather(states, self._last_token(), integer(1), batch_dims=1), "score")
        # Like transformers, this trusts a head that is in the checkpoint over a config that says it is tied.
        # Where the two are equal, OpenVINO stores them once.
        name = f"{self.head_name}.weight"
        is_tied = self.config.tie_word_embeddings and name not in self.weights.names
        head = self._table if is_tied else layers.token_table(self.config, self.weights, name)
        return op.matmul(states, head, False, True)

    def window(self, layer: int) -> int | None:
        """How many tokens one sees in this layer, itself included, unless it sees all before it."""
        return None

    def mask(self, window: int | None) -> Node:
        """Padding needs no mask: paged attention has none, and elsewhere it comes after every real token."""
        seen, positions = layers.token_indices(self.attention_mask), op.unsqueeze(self.positions, integers(1, 3))
        visible = op.less_equal(seen, positions)
        if window is None:
            return op.select(visible, real(0), real(-np.inf))
        # The paged attention transformation reads the window from exactly this pattern, idle steps included.
        true = op.constant(np.array(True))
        near = op.bitwise_and(true, op.greater(seen, op.add(positions, integer(-window))))
        visible = op.bitwise_and(op.bitwise_and(true, op.bitwise_and(near, visible)), true)
        visible = op.broadcast(visible, integers(1, 1, 1, 1), broadcast_spec="BIDIRECTIONAL")
        return layers.sliced(op.select(visible, real(0), real(-np.inf)), 0, axis=3)

    def split_heads(self, fused: Node) -> list[Node]:
        """From all queries, then all keys, then all values, to three of [batch, length, heads, head size]."""
        counts = (self.heads, self.kv_heads, self.kv_heads)
        parts = layers.split(fused, *(count * self.head_size for count in counts))
        return [layers.split_heads(part, count, self.head_size) for part, count in zip(parts, counts, strict=True)]

    def attend(self, layer: int, query: Node, key: Node, value: Node, scale: float) -> Node:
        """From three of [batch, heads, length, head size] to [batch, length, heads * head size]."""
        if self.kind == "language":
            key, value = self._append_to_cache(key, layer, "key"), self._append_to_cache(value, layer, "value")
        if (window := self.window(layer)) not in self._masks:
            self._masks[window] = self.mask(window)
        key, value = self._repeat_kv(key), self._repeat_kv(value)
        attended = op.scaled_dot_product_attention(query, key, value, self._masks[window], real(scale))
        return layers.merge_heads(attended, self.heads * self.head_size)

    def _last_token(self) -> Node:
        """As in transformers, a padding token at the end of the text itself does not count."""
        counts = self.attention_mask
        if (padding := self.config.pad_token_id) is not None:
            counts = op.select(op.equal(self.tokens, integer(padding)), integer(0), counts)
        return op.reduce_max(op.multiply(counts, self.positions), integers(1), False)

    def _append_to_cache(self, new: Node, layer: int, role: str) -> Node:
        """The paged attention transformation looks for exactly this pattern of nodes, and this variable name."""
        info = VariableInfo()
        info.variable_id = f"past_key_values.{layer}.{role}present.{layer}.{role}"
        info.data_shape = ov.PartialShape([-1, self.kv_heads, -1, self.head_size])
        info.data_type = ov.Type.f32
        variable = Variable(info)
        batch = op.gather(op.shape_of(self.tokens), integers(0), integer(0))
        empty = op.broadcast(real(0), op.concat([batch, integers(self.kv_heads, 0, self.head_size)], 0))
        past = op.gather(op.read_value(empty, variable), self._beams, integer(0))
        whole = op.concat([past, new], 2)
        self.cache_writes.append(op.assign(whole, variable))
        return whole

    def _repeat_kv(self, shared: Node) -> Node:
        if self.heads == self.kv_heads:
            return shared
        repeats = integers(1, 1, self.heads // self.kv_heads, 1, 1)
        repeated = op.broadcast(op.unsqueeze(shared, integers(2)), repeats, broadcast_spec="BIDIRECTIONAL")
        return op.reshape(repeated, integers(0, self.heads, -1, self.head_size), True)
