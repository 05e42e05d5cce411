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


def body_and_head(graph_file: Path, architecture: str) -> tuple[ov.Model, ov.Model]:
    """The body gives each token's last hidden state. The head gives, for some of those, logits and their log-sum.

    Apart, the head runs only where a score is wanted, in chunks, and also long after the body did.
    """
    model = ov.Core().read_model(graph_file)
    try:
        put_on_paged_attention(model)
        logits = model.get_results()[0].input_value(0)
        projection = _projection(logits)
        hidden = projection.input_value(0)
        body = ov.Model([hidden], model.get_parameters(), "body")
        state = op.parameter([-1, 1, hidden.partial_shape[2].get_length()], hidden.element_type)
        projection.input(0).replace_source_output(state.output(0))
        head = ov.Model([logits, _log_sum_exp(logits).output(0)], [state], "head")
    except RuntimeError as error:
        raise _refusal(architecture, "OpenVINO cannot put its graph on paged attention") from error
    names = {port.any_name for port in body.inputs if not port.any_name.startswith(CACHE_PREFIXES)}
    if names != BODY_INPUTS or model.get_sinks():
        raise _refusal(architecture, "its graph has inputs or state beside the paged cache")
    return body, head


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
