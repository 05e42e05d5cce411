"""Finds out whether the processor multiplies 8-bit matrices with instructions that are made for it."""

from functools import cache

import numpy as np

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
