"""Stores a prepared model's weights in 8 or 4 bits."""

import logging
import shutil
from contextlib import redirect_stdout
from importlib.util import find_spec
from io import StringIO
from pathlib import Path

import openvino as ov

from ovbatch_core.constants import Precision
from ovbatch_core.errors import ModelError
from ovbatch_worker.models.convert.int8 import in_8_bits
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
    graph = in_8_bits(graph, exact) if precision == "int8" else _in_4_bits(graph)
    all_but_graph = shutil.ignore_patterns("openvino_model.*")
    shutil.copytree(exact.folder, folder, ignore=all_but_graph, dirs_exist_ok=True)
    save_graph(graph, folder, keep_16_bit=False)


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
