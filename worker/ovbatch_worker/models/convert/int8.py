"""Rewrites a graph's matrix products with both sides in 8 bits, the form that VNNI and AMX multiply.

Each row of weights has one scale. So has each token, found as the model runs, so that no calibration data is needed
and no token's scale depends on another's. A few of a token's channels are far larger than the rest, and one scale
would round the rest away. So both sides are first rotated by a Hadamard matrix, which spreads each channel over its
neighbours and leaves the product as it was.
"""

import math
from collections import defaultdict

import numpy as np
import openvino as ov
import openvino.opset15 as op

from ovbatch_worker.models.architectures.layers import Node, integers, real
from ovbatch_worker.models.architectures.weights import BFLOAT16, Array
from ovbatch_worker.models.prepared import ROUNDED_TOKENS, PreparedModel

# Channels that are rotated together. Twice as many cost twice as much, and were hardly more accurate.
_BLOCK = 32
_LARGEST_WEIGHT = 127
_SMALLEST_PEAK = float(np.finfo(np.float16).smallest_normal)  # a token of zeros must not be divided by zero


def in_8_bits(graph: ov.Model, model: PreparedModel) -> ov.Model:
    nodes = graph.get_ordered_ops()
    products = [node for node in nodes if node.get_type_name() == "MatMul" and _reads_weights(node, 1)]
    # openvino-genai computes a language model's head only for the last tokens, if it finds the head in its usual form.
    head = products[-1] if products and model.kind == "language" else None
    readers: defaultdict[ov.Output, list[Node]] = defaultdict(list)
    for product in products:
        if product != head and _multiplies_tokens(product):
            readers[product.input_value(0)].append(product)
        else:
            _compress_weights(product)
    for together in readers.values():
        _compress_both_sides(together)
    for node in nodes:
        is_table = (
            node.get_type_name() == "Gather" and _reads_weights(node, 0) and not node.input_value(2).node.data.any()
        )
        if is_table and len(_stored(node, 0)) >= model.vocabulary_size:
            _compress_table(node)
    return graph


def _constant(node: Node, port: int) -> Node:
    source = node.input_value(port).node
    return source.input_value(0).node if source.get_type_name() == "Convert" else source


def _reads_weights(node: Node, port: int) -> bool:
    is_real = node.get_input_element_type(port) == ov.Type.f32
    return bool(is_real and (stored := _constant(node, port)).get_type_name() == "Constant" and len(stored.shape) > 1)


def _stored(node: Node, port: int) -> Array:
    stored = _constant(node, port)
    weights: Array = stored.data.view(BFLOAT16) if stored.get_element_type() == ov.Type.bf16 else stored.data
    return weights


def _rows(product: Node) -> Array:
    """Its weights, with a row for each output."""
    return _stored(product, 1) if product.get_attributes()["transpose_b"] else _stored(product, 1).T


def _multiplies_tokens(product: Node) -> bool:
    """Whether its input is [batch, length, width]. What follows the pooling is too little to matter."""
    states, weights = (port.get_partial_shape() for port in product.inputs())
    return bool(states.rank == 3 and weights.rank == 2 and not product.get_attributes()["transpose_a"])


def _asymmetric(stored: Array, axis: int) -> tuple[Array, Array, Array]:
    """Cuts the range along `axis` into 255 steps. Gives each weight's step, the step of zero, and a step's size."""
    weights = stored.astype(np.float32)
    low, high = weights.min(axis, keepdims=True, initial=0), weights.max(axis, keepdims=True, initial=0)
    scales = np.where(high > low, (high - low) / 255, 1)
    zeros = np.rint(-low / scales)
    weights /= scales
    weights += zeros
    return np.rint(weights, out=weights).clip(0, 255, out=weights).astype(np.uint8), zeros.astype(np.uint8), scales


def _dequantised(steps: Node, zeros: Node, scales: Node) -> Node:
    """Before a matrix product, the plugins keep this pattern in 8 bits."""
    return op.multiply(op.subtract(op.convert(steps, "f32"), op.convert(zeros, "f32")), scales)


def _compress_weights(product: Node) -> None:
    parts = _asymmetric(_stored(product, 1), -1 if product.get_attributes()["transpose_b"] else -2)
    product.input(1).replace_source_output(_dequantised(*map(op.constant, parts)).output(0))


def _compress_table(look_up: Node) -> None:
    """Only the rows that are looked up are widened. In the usual pattern, the CPU would widen the whole table."""
    parts = _asymmetric(_stored(look_up, 0), -1)
    rows = (op.gather(op.constant(part), *look_up.input_values()[1:]) for part in parts)
    look_up.output(0).replace(_dequantised(*rows).output(0))


def _compress_both_sides(products: list[Node]) -> None:
    """Of products that have one input."""
    states, width = products[0].input_value(0), _rows(products[0]).shape[1]
    rotation = _hadamard(math.gcd(width, _BLOCK))
    blocks = op.reshape(states, integers(0, 0, width // len(rotation), len(rotation)), True)
    rotated = op.reshape(op.matmul(blocks, real(rotation), False, True), integers(0, 0, width), True)
    # Two reductions are faster than taking absolute values first, which writes every value once more.
    highest, lowest = (reduce(rotated, integers(2), True) for reduce in (op.reduce_max, op.reduce_min))
    peaks = op.maximum(op.maximum(highest, op.negative(lowest)), real(_SMALLEST_PEAK))
    # The plugins take this node, with these 256 levels, as the place where a signed byte begins.
    low, high = real(-128 / 127), real(1)
    tokens = op.fake_quantize(op.divide(rotated, peaks), low, high, low, high, 256)
    tokens.set_friendly_name(f"{ROUNDED_TOKENS} {products[0].get_friendly_name()}")
    for product in products:
        rows = _rows(product).astype(np.float32, order="C")
        weights = _symmetric((rows.reshape(-1, len(rotation)) @ rotation).reshape(rows.shape))
        product.output(0).replace(op.multiply(op.matmul(tokens, weights, False, True), peaks).output(0))


def _symmetric(rows: Array) -> Node:
    peaks = np.abs(rows).max(axis=1, keepdims=True)
    scales = np.where(peaks > 0, peaks / _LARGEST_WEIGHT, 1)
    return op.multiply(op.convert(op.constant(np.rint(rows / scales).astype(np.int8)), "f32"), real(scales))


def _hadamard(size: int) -> Array:
    """Symmetric, and its own inverse. `size` is a power of two."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return (matrix / math.sqrt(size)).astype(np.float32)
