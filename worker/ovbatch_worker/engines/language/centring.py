"""Keeps a language model's head accurate in bf16, by taking the mean row out of its weights.

In some models all rows of the head share a large part, so that GPT-2's logits lie near -100.
That part changes no logprob, yet the errors of rounding it do. Computed apart, its error is the same for every token.
"""

import numpy as np
import openvino as ov
import openvino.opset15 as op


def centre_weights(head: ov.Model) -> None:
    """Gives the head a last output, the offset to add to each of its others.

    Weights that are quantised or already in bf16 stay as they are, since they would be rounded a second time. So does a
    head that does not end in its matrix product.
    """
    product = head.get_results()[0].input_value(0).node
    if product.get_type_name() != "MatMul" or not product.get_attributes()["transpose_b"]:
        return
    stored = product.input_value(1).node
    if stored.get_type_name() == "Convert":
        stored = stored.input_value(0).node
    if stored.get_type_name() == "Constant" and stored.get_element_type() in (ov.Type.f32, ov.Type.f16):
        mean = stored.data.mean(axis=0, dtype=np.float32, keepdims=True)
        product.input(1).replace_source_output(op.constant(stored.data - mean, shared_memory=True).output(0))
        head.add_results([op.result(op.matmul(product.input_value(0), op.constant(mean), False, True))])
