"""Whether the processor has instructions for 8-bit matrices, and how an int8 graph runs where it has none."""

from functools import cache
from typing import Any

import numpy as np

from ovbatch_worker.models.prepared import ROUNDED_TOKENS

_SIZE = 64


@cache
def has_int8_units() -> bool:
    """True with VNNI or AMX. OpenVINO reports INT8 for every processor, so this tries the largest products.

    Without those instructions, x86 adds pairs of products in 16 bits. That saturates silently, and is no faster than
    float32.
    """
    import openvino as ov  # not at the top: the supervising process describes a device without loading OpenVINO
    import openvino.opset15 as op

    states = op.parameter([-1, 1, _SIZE], np.float32)
    low, high = np.float32(-128), np.float32(127)
    weights = op.multiply(op.convert(op.constant(np.full((_SIZE, _SIZE), 127, np.int8)), "f32"), np.float32(0.5))
    product = op.matmul(op.fake_quantize(states, low, high, low, high, 256), weights, False, True)
    properties = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = ov.compile_model(ov.Model([product], [states]), "CPU", properties)
    sums = compiled(np.full((_SIZE, 1, _SIZE), high))[0]
    return bool((sums == 127 * 127 * _SIZE / 2).all())


def fit_to_device(graph: Any, *, is_cpu: bool) -> None:
    """Leaves an int8 graph's activations in floating point, where rounding them would only cost accuracy and time.

    A GPU's plugin rounds them by itself where that gains.
    """
    import openvino.opset15 as op

    for node in graph.get_ops():
        if node.get_friendly_name().startswith(ROUNDED_TOKENS) and not (is_cpu and has_int8_units()):
            tokens, peaks = node.input_value(0).node.input_values()
            peaks.replace(op.constant(np.float32(1)).output(0))
            node.output(0).replace(tokens)
