"""Stores a prepared model's weights in 8 or 4 bits."""

import logging
import shutil
from contextlib import redirect_stdout
from importlib.util import find_spec
from io import StringIO
from pathlib import Path

import numpy as np
import openvino as ov
import openvino.opset15 as op

from ovbatch_core.constants import Precision
from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures.weights import BFLOAT16, Array
from ovbatch_worker.models.convert.save import save_graph
from ovbatch_worker.models.prepared import GRAPH_FILE, PreparedModel
from ovbatch_worker.models.progress import Progress

# Weights that share a scale in 4 bits. The largest that divides every row of the model is used.
_GROUP_SIZES = (128, 64, 32, 16)
_WHOLE_ROW = -1


def compress(exact: PreparedModel, precision: Precision, folder: Path, progress: Progress) -> None:
    if precision == "int4" and not find_spec("nncf"):
        raise ModelError(f"--precision {precision} takes NNCF; run pip install 'ovbatch[compress]'")
    graph = ov.Core().read_model(exact.folder / GRAPH_FILE)
    if _is_quantised(graph):
        raise ModelError("the model was published with quantised weights; leave out --precision to use them")
    progress.begin(f"compressing to {precision}")
    graph = _in_4_bits(graph) if precision == "int4" else _in_8_bits(graph)
    all_but_graph = shutil.ignore_patterns("openvino_model.*")
    shutil.copytree(exact.folder, folder, ignore=all_but_graph, dirs_exist_ok=True)
    save_graph(graph, folder, keep_16_bit=False)


def _in_8_bits(graph: ov.Model) -> ov.Model:
    for node in graph.get_ordered_ops():
        is_product = node.get_type_name() == "MatMul" and node.get_attributes()["transpose_b"]
        if is_product or node.get_type_name() == "Gather":
            source = node.input_value(int(is_product))
            if (matrix := _stored_matrix(source)) is not None:
                source.replace(_quantised_rows(matrix).output(0))
    return graph


def _stored_matrix(source: ov.Output) -> Array | None:
    node = source.node.input_value(0).node if source.node.get_type_name() == "Convert" else source.node
    if node.get_type_name() != "Constant" or len(node.shape) != 2 or source.element_type != ov.Type.f32:
        return None
    return node.data.view(BFLOAT16) if node.get_element_type() == ov.Type.bf16 else node.data


def _quantised_rows(matrix: Array) -> ov.Node:
    """Each row's range in 255 steps, in the pattern that the plugins keep in 8 bits."""
    values = matrix.astype(np.float32)
    low, high = values.min(axis=1, keepdims=True, initial=0), values.max(axis=1, keepdims=True, initial=0)
    scales = np.where(high > low, (high - low) / 255, 1)
    zeros = np.rint(-low / scales)
    steps = np.clip(np.rint(values / scales) + zeros, 0, 255)
    stored, zero_points = (op.convert(op.constant(each.astype(np.uint8)), "f32") for each in (steps, zeros))
    return op.multiply(op.subtract(stored, zero_points), op.constant(scales))


def _in_4_bits(graph: ov.Model) -> ov.Model:
    # NNCF prints its tables and bars on standard output, where the results may be going.
    with redirect_stdout(StringIO()):
        import nncf

        nncf.set_log_level(logging.ERROR)
        return nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT4_ASYM, group_size=_group_size(graph))


def _is_quantised(graph: ov.Model) -> bool:
    matrices = [n for n in graph.get_ops() if n.get_type_name() == "Constant" and len(n.shape) > 1]
    return bool(max(matrices, key=lambda node: node.get_byte_size()).get_element_type().bitwidth <= 8)


def _group_size(graph: ov.Model) -> int:
    products = [node for node in graph.get_ops() if node.get_type_name() == "MatMul"]
    matrices = [node.get_input_partial_shape(1) for node in products]
    rows = {shape.to_shape()[-1] for shape in matrices if shape.is_static}
    return next((size for size in _GROUP_SIZES if all(row % size == 0 for row in rows)), _WHOLE_ROW)
