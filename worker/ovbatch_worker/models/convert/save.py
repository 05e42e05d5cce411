"""Saves a graph, with weights that were published in 16 bits still in 16 bits."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import openvino as ov

from ovbatch_worker.models.architectures import layers
from ovbatch_worker.models.architectures.weights import BFLOAT16, Array
from ovbatch_worker.models.prepared import GRAPH_FILE


def save_graph(graph: ov.Model, folder: Path, *, keep_16_bit: bool) -> None:
    """Without `keep_16_bit`, OpenVINO converts the graph's 16-bit weights to float32 as it loads them."""
    ov.save_model(graph, folder / GRAPH_FILE, compress_to_fp16=False)
    if keep_16_bit:
        _mark_decompression(folder / GRAPH_FILE)


def narrow_weights(graph: ov.Model) -> None:
    """Stores an exporter's float32 matrices in 16 bits, where that changes no value."""
    for node in graph.get_ops():
        if node.get_type_name() != "Constant" or node.get_element_type() != ov.Type.f32:
            continue
        readers = node.output(0).get_target_inputs()
        is_matrix = all(reader.get_node().get_type_name() in ("MatMul", "Gather") for reader in readers)
        if is_matrix and (narrow := _without_loss(node.data)) is not None:
            node.output(0).replace(layers.matrix(narrow).output(0))


def _without_loss(values: Array) -> Array | None:
    with np.errstate(over="ignore"):
        candidates = (values.astype(dtype) for dtype in (BFLOAT16, np.float16))
        return next((narrow for narrow in candidates if np.array_equal(narrow, values)), None)


def _mark_decompression(path: Path) -> None:
    # The mark is part of the file format, but OpenVINO's Python interface cannot set it on a node.
    document = ElementTree.parse(path)
    by_id = {layer.get("id"): layer for layer in document.iterfind("layers/layer")}
    for edge in document.iterfind("edges/edge"):
        stored, reader = by_id[edge.get("from-layer")], by_id[edge.get("to-layer")]
        is_narrow = any(stored.find(f"data[@element_type='{t}']") is not None for t in ("f16", "bf16"))
        if stored.get("type") == "Const" and is_narrow and reader.get("type") == "Convert":
            marks = reader.find("rt_info")
            marks = ElementTree.SubElement(reader, "rt_info") if marks is None else marks
            if marks.find("attribute[@name='decompression']") is None:
                ElementTree.SubElement(marks, "attribute", name="decompression", version="0")
    document.write(path, encoding="utf-8", xml_declaration=True)
