"""The layers that every architecture is made of, as OpenVINO nodes in the forms that the plugins fuse."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import openvino as ov
import openvino.opset15 as op

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures.weights import BFLOAT16, Array, Unsupported, Weights

Node: TypeAlias = ov.Node
Config: TypeAlias = Any
"""A transformers configuration, which has the defaults that config.json leaves out."""

_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "silu": op.swish,
    "swish": op.swish,
    "relu": op.relu,
    "gelu": lambda x: op.gelu(x, "erf"),
    "gelu_new": lambda x: op.gelu(x, "tanh"),
    "gelu_fast": lambda x: op.gelu(x, "tanh"),
    "gelu_pytorch_tanh": lambda x: op.gelu(x, "tanh"),
}
_ACTIVATION_FLOOR = -128  # from here down, all of them are zero in float32

# Not minus infinity, and within float16's range, so that no arithmetic turns the mask into NaN.
_MASKED = float(np.finfo(np.float16).min)


def activation(name: str) -> Callable[[Node], Node]:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"the activation {name}")
    # The floor changes no value. It keeps the CPU plugin from fusing the activation into the matrix product before
    # it, which would then run on a kernel that is a quarter slower.
    return lambda x: _ACTIVATIONS[name](op.maximum(real(_ACTIVATION_FLOOR), x))


def integers(*values: int) -> Node:
    return op.constant(np.array(values, np.int64))


def integer(value: int) -> Node:
    return op.constant(np.array(value, np.int64))


def real(value: float | Array) -> Node:
    return op.constant(np.asarray(value, np.float32))


def named(node: Node, name: str) -> Node:
    node.output(0).set_names({name})
    return node


def token_input(name: str) -> Node:
    """An input with one integer for each token of each text."""
    return named(op.parameter([-1, -1], np.int64, name=name), name)


def token_indices(tokens: Node) -> Node:
    """0, 1, 2, ... along the second axis of `tokens`."""
    length = op.gather(op.shape_of(tokens), integer(1), integer(0))
    return op.range(integer(0), length, integer(1), ov.Type.i64)


def token_offsets(tokens: Node) -> Node:
    """[length, length]: how far each column's token lies after each row's."""
    indices = token_indices(tokens)
    return op.subtract(indices, op.unsqueeze(indices, integers(1)))


def bidirectional_mask(attention_mask: Node, reach: int | None = None) -> Node:
    """What is added to attention scores to hide the padding, and the tokens more than `reach` away on either side."""
    is_hidden = op.equal(op.unsqueeze(attention_mask, integers(1, 2)), integer(0))
    if reach is not None:
        distances = op.abs(token_offsets(attention_mask))
        # Padding still sees itself: a row with nothing to see could give NaN in 16 bits, which would spread.
        is_hidden = op.greater(distances, op.select(is_hidden, integer(0), integer(reach)))
    return op.select(is_hidden, real(_MASKED), real(0))


def sliced(x: Node, start: int, stop: int = np.iinfo(np.int64).max, *, axis: int) -> Node:
    return op.slice(x, integers(start), integers(stop), integers(1), integers(axis))


def matrix(array: Array) -> Node:
    """A float32 node whose constant keeps the type that the weights were published in."""
    if array.dtype == np.float32:
        return op.constant(np.ascontiguousarray(array), shared_memory=True)
    if array.dtype not in (BFLOAT16, np.float16):
        raise Unsupported(f"weights of type {array.dtype}")
    # The tensor owns its memory: one made over the array would not keep the array alive.
    tensor = ov.Tensor(ov.Type.bf16 if array.dtype == BFLOAT16 else ov.Type.f16, array.shape)
    tensor.data.view(array.dtype)[:] = array
    return op.convert(ov.op.Constant(tensor, shared_memory=True), "f32")


def look_up(table: Node, indices: Node) -> Node:
    return op.gather(table, op.convert(indices, "i32"), integer(0))


def linear(x: Node, weights: Weights, *names: str, bias: bool, transposed: bool = False) -> Node:
    """Several names are fused into one matrix product, which is faster than one for each."""
    stacked = weights.stacked([f"{name}.weight" for name in names], axis=int(transposed))
    biases = weights.stacked([f"{name}.bias" for name in names]) if bias else None
    return affine(x, stacked.T if transposed else stacked, biases)


def affine(x: Node, weight: Array, bias: Array | None) -> Node:
    x = op.matmul(x, matrix(weight), False, True)
    return x if bias is None else op.add(x, _along_last_axis(x, bias))


def token_table(config: Config, weights: Weights, name: str) -> Node:
    table = weights.read(name)
    if len(table) != config.vocab_size:
        raise ModelError(
            f"the checkpoint has {len(table):,} tokens and vocab_size is {config.vocab_size:,}; "
            "check that its weights belong to its config.json"
        )
    return matrix(table)


def rms_norm(x: Node, scale: Array, epsilon: float) -> Node:
    mean_square = op.reduce_mean(op.power(x, real(2)), integers(-1), True)
    inverse_root = op.divide(real(1), op.sqrt(op.add(mean_square, real(epsilon))))
    return op.multiply(_along_last_axis(x, scale), op.multiply(x, inverse_root))


def layer_norm(x: Node, weights: Weights, name: str, epsilon: float, *, bias: bool = True) -> Node:
    # Checkpoints that came from TensorFlow keep its names.
    scale, shift = ("gamma", "beta") if f"{name}.gamma" in weights.names else ("weight", "bias")
    x = op.mvn(x, integers(-1), True, epsilon, "inside_sqrt")
    x = op.multiply(x, _along_last_axis(x, weights.read(f"{name}.{scale}")))
    return op.add(x, _along_last_axis(x, weights.read(f"{name}.{shift}"))) if bias else x


def split(x: Node, *widths: int) -> list[Node]:
    return list(op.variadic_split(x, integer(-1), integers(*widths)).outputs())


def split_heads(x: Node, count: int, size: int) -> Node:
    """From [batch, length, count * size] to [batch, length, count, size]."""
    return op.reshape(x, integers(0, 0, count, size), True)


def heads_first(x: Node) -> Node:
    """Swaps the length and head axes."""
    return op.transpose(x, integers(0, 2, 1, 3))


def merge_heads(x: Node, width: int) -> Node:
    """From [batch, count, length, size] to [batch, length, width]."""
    return op.reshape(heads_first(x), integers(0, 0, width), True)


def _along_last_axis(x: Node, vector: Array) -> Node:
    rank = x.get_output_partial_shape(0).rank.get_length()
    return real(vector.reshape(*[1] * (rank - 1), -1))
