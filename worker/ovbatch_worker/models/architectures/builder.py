"""What the builders of all families share."""

from abc import ABC, abstractmethod

import numpy as np
import openvino as ov
import openvino.opset15 as op

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.layers import Config, Node
from ovbatch_worker.models.architectures.weights import Weights
from ovbatch_worker.models.prepared import Kind


class Builder(ABC):
    """Builds one model's graph, which ends in logits or, for embedding, in each token's hidden state.

    A subclass raises Unsupported for a setting in its constructor, so that the route is known without the weights.
    """

    prefix: str
    """What the names of the body's tensors start with, in a checkpoint that has a head."""
    weights: Weights

    def __init__(self, config: Config, kind: Kind) -> None:
        self.config, self.kind = config, kind
        self.tokens = layers.token_input("input_ids")
        self.attention_mask = layers.token_input("attention_mask")
        self.inputs = [self.tokens, self.attention_mask]
        self.cache_writes: list[Node] = []

    def build(self, weights: Weights) -> ov.Model:
        self.weights = weights
        states = self.hidden_states(weights.prefix(self.prefix))
        if self.kind == "embedding":
            return ov.Model([layers.named(states, "last_hidden_state")], self.inputs)
        return ov.Model([op.result(layers.named(self.logits(states), "logits"))], self.cache_writes, self.inputs)

    @abstractmethod
    def hidden_states(self, body: str) -> Node:
        """[batch, length, width], from the tensors whose names start with `body`."""

    @abstractmethod
    def logits(self, states: Node) -> Node:
        """[batch, labels] for a classifier, and [batch, length, vocabulary] for a language model."""

    def linear(self, x: Node, *names: str) -> Node:
        return layers.linear(x, self.weights, *names, bias=f"{names[0]}.bias" in self.weights.names)

    def linear_halves(self, x: Node, name: str) -> list[Node]:
        """A product for each half of the outputs, which is faster than copying one product's result apart."""
        matrices = np.split(self.weights.read(f"{name}.weight"), 2)
        biases = (
            np.split(self.weights.read(f"{name}.bias"), 2) if f"{name}.bias" in self.weights.names else [None, None]
        )
        return [layers.affine(x, matrix, bias) for matrix, bias in zip(matrices, biases, strict=True)]
