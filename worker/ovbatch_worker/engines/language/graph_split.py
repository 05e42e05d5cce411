"""Cuts a language model's graph in two: a body on paged attention, and an output head."""

from pathlib import Path

import openvino as ov
import openvino.opset13 as op

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.paging import put_on_paged_attention

BODY_INPUTS = {
    "input_ids",
    "position_ids",
    "max_context_len",
    "past_lens",
    "subsequence_begins",
    "block_indices",
    "block_indices_begins",
}
CACHE_PREFIXES = ("key_cache.", "value_cache.")

Graphs = tuple[ov.Model, ov.Model]


def body_and_head(graph_file: Path, architecture: str) -> Graphs:
    """The body gives each token's state. The head gives, for some of those, logits and their log-sum.

    Split off, the head runs only where a score is wanted, in chunks, and also long after the body did. No later token
    needs what follows the last attention, so the head begins there wherever the graph allows.
    """
    model = ov.Core().read_model(graph_file)
    try:
        put_on_paged_attention(model)
        logits, nodes = model.get_results()[0].input_value(0), model.get_ordered_ops()
        readers = _inputs_at_cut(nodes, _after_last_attention(nodes)) or _inputs_at_cut(nodes, _projection(logits))
        states = list(dict.fromkeys(reader.get_source_output() for reader in readers))
        body = ov.Model(states, model.get_parameters(), "body")
        parameters = {state: op.parameter([-1, 1, _width(state)], state.element_type) for state in states}
        for reader in readers:
            reader.replace_source_output(parameters[reader.get_source_output()].output(0))
        head = ov.Model([logits, _log_sum_exp(logits).output(0)], list(parameters.values()), "head")
    except RuntimeError as error:
        raise _refusal(architecture, "OpenVINO cannot put its graph on paged attention") from error
    names = {port.any_name for port in body.inputs if not port.any_name.startswith(CACHE_PREFIXES)}
    if names != BODY_INPUTS or model.get_sinks():
        raise _refusal(architecture, "its graph has inputs or state beside the paged cache")
    return body, head


def keep_weights_in_16_bits(graph: ov.Model) -> None:
    """Each product then widens them as it goes, in place of the compiler. The arithmetic is float32 either way."""
    for node in graph.get_ops():
        widens = node.get_type_name() == "Convert" and node.get_input_element_type(0) in (ov.Type.bf16, ov.Type.f16)
        if widens and node.input_value(0).node.get_type_name() == "Constant":
            node.get_rt_info()["decompression_0"] = ""  # the plugin looks only for the key


def _after_last_attention(nodes: list[ov.Node]) -> ov.Node:
    """The matrix product that joins the last attention's heads."""
    attention = [node for node in nodes if node.get_type_name() == "PagedAttentionExtension"][-1]
    product = next(node for node in _descendants(nodes, attention) if node.get_type_name() == "MatMul")
    # In int8 it begins with a rotation, for which each token's vector is first cut into blocks.
    return product.input_value(0).node if product.get_input_partial_shape(0).rank == 4 else product


def _inputs_at_cut(nodes: list[ov.Node], first: ov.Node) -> list[ov.Input]:
    """Where `first` and all after it read from the nodes before, if they read only vectors, one for each token."""
    head = _descendants(nodes, first)
    sources = ((port, port.get_source_output().node) for node in head for port in node.inputs())
    readers = [port for port, source in sources if source not in head and not _is_constant(source)]
    return readers if all(_width(reader.get_source_output()) for reader in readers) else []


def _descendants(nodes: list[ov.Node], first: ov.Node) -> dict[ov.Node, None]:
    """`first` and all that depend on it, in the order in which they run."""
    found = {first: None}
    for node in nodes[nodes.index(first) :]:
        if any(value.node in found for value in node.input_values()):
            found[node] = None
    return found


def _is_constant(node: ov.Node) -> bool:
    """Also true of a weight that has only been converted or scaled."""
    is_static = node.get_output_partial_shape(0).is_static and node.get_type_name() != "Parameter"
    return is_static and all(_is_constant(value.node) for value in node.input_values())


def _width(state: ov.Output) -> int | None:
    """Of an output whose shape is [tokens, 1, width]."""
    shape = state.partial_shape
    is_per_token = shape.rank == 3 and shape[0].is_dynamic and shape[2].is_static and state.element_type.is_real()
    return shape[2].get_length() if is_per_token else None


def _projection(logits: ov.Output) -> ov.Node:
    """The last matrix product. A bias, a scale or a soft cap after it stays in the head."""
    node = logits.node
    while node.get_type_name() != "MatMul":
        sources = [source.node for source in node.input_values() if source.node.get_type_name() != "Constant"]
        if not sources:
            raise RuntimeError("the graph has no output head")
        node = sources[0]
    return node


def _log_sum_exp(logits: ov.Output) -> ov.Node:
    best = op.reduce_max(logits, [2], True)
    return op.add(op.log(op.reduce_sum(op.exp(op.subtract(logits, best)), [2], True)), best)


def _refusal(architecture: str, cause: str) -> ModelError:
    return ModelError(f"this {architecture} model cannot give logprobs: {cause}")
