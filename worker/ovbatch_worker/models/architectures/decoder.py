"""What all decoders share: their inputs, causal attention over a cache of keys and values, and the head."""

import numpy as np
import openvino as ov
import openvino.opset15 as op
from openvino.op.util import Variable, VariableInfo

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.layers import Config, Node, integer, integers, real
from ovbatch_worker.models.architectures.weights import Weights
from ovbatch_worker.models.prepared import Kind


def sliding_window(config: Config) -> int | None:
    """How far back a token can look, where that is less than the whole context."""
    window: int | None = getattr(config, "sliding_window", None) or getattr(config, "window_size", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    positions = getattr(config, "max_position_embeddings", None)
    return window if window and slides and (not positions or window < positions) else None


class Decoder:
    """Builds a decoder's graph. For embedding it has no cache and no head, and ends in the hidden states."""

    def __init__(self, kind: Kind, *, heads: int, kv_heads: int, head_size: int) -> None:
        self._generates = kind == "language"
        self._heads, self._kv_heads, self._head_size = heads, kv_heads, head_size
        self._writes: list[Node] = []
        self.tokens = layers.token_input("input_ids")
        self._attention_mask = layers.token_input("attention_mask")
        self._beams = layers.named(op.parameter([-1], np.int32, name="beam_idx"), "beam_idx")
        if self._generates:
            self.positions = layers.token_input("position_ids")
        else:
            self.positions = op.unsqueeze(layers.token_indices(self.tokens), integers(0))
        # Causal alone: paged attention brings a mask of its own, and texts to embed are padded on the right.
        seen = layers.token_indices(self._attention_mask)
        visible = op.less_equal(seen, op.unsqueeze(self.positions, integers(1, 3)))
        self._mask = op.select(visible, real(0), real(-np.inf))

    def attend(self, layer: int, query: Node, key: Node, value: Node, scale: float) -> Node:
        """From three of [batch, heads, length, head size] to [batch, length, heads * head size]."""
        if self._generates:
            key, value = self._append_to_cache(key, layer, "key"), self._append_to_cache(value, layer, "value")
        key, value = self._repeat_kv(key), self._repeat_kv(value)
        attended = op.scaled_dot_product_attention(query, key, value, self._mask, real(scale))
        return layers.merge_heads(attended, self._heads * self._head_size)

    def finish(self, hidden: Node, config: Config, weights: Weights, embeddings: Node) -> ov.Model:
        inputs = [self.tokens, self._attention_mask]
        if not self._generates:
            return ov.Model([layers.named(hidden, "last_hidden_state")], inputs)
        # Like transformers, this trusts a head that is in the checkpoint over a config that says it is tied.
        # Where the two are equal, OpenVINO stores them once.
        is_tied = config.tie_word_embeddings and "lm_head.weight" not in weights.names
        head = embeddings if is_tied else layers.token_table(config, weights, "lm_head.weight")
        logits = layers.named(op.matmul(hidden, head, False, True), "logits")
        return ov.Model([op.result(logits)], self._writes, [*inputs, self.positions, self._beams])

    def _append_to_cache(self, new: Node, layer: int, role: str) -> Node:
        """The paged attention transformation looks for exactly this pattern of nodes, and this variable name."""
        info = VariableInfo()
        info.variable_id = f"past_key_values.{layer}.{role}present.{layer}.{role}"
        info.data_shape = ov.PartialShape([-1, self._kv_heads, -1, self._head_size])
        info.data_type = ov.Type.f32
        variable = Variable(info)
        batch = op.gather(op.shape_of(self.tokens), integers(0), integer(0))
        empty = op.broadcast(real(0), op.concat([batch, integers(self._kv_heads, 0, self._head_size)], 0))
        past = op.gather(op.read_value(empty, variable), self._beams, integer(0))
        whole = op.concat([past, new], 2)
        self._writes.append(op.assign(whole, variable))
        return whole

    def _repeat_kv(self, shared: Node) -> Node:
        if self._heads == self._kv_heads:
            return shared
        repeats = integers(1, 1, self._heads // self._kv_heads, 1, 1)
        repeated = op.broadcast(op.unsqueeze(shared, integers(2)), repeats, broadcast_spec="BIDIRECTIONAL")
        return op.reshape(repeated, integers(0, self._heads, -1, self._head_size), True)
