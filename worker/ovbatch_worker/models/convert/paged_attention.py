"""Checks up to what length a graph gives correct answers on paged attention, which both language engines use."""

import openvino as ov

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures.decoder import sliding_window
from ovbatch_worker.models.architectures.layers import Config
from ovbatch_worker.models.paging import put_on_paged_attention

_WINDOW_INPUT = 10
_EXPORT_AGAIN = "export it with `optimum-cli export openvino --task text-generation-with-past`"


def servable_length(name: str, graph: ov.Model, config: Config, positions: int) -> int:
    """The longest text that gets the model's own answers. Raises if there is none."""
    limits = [positions]
    # The transformation drops the graph's mask, and keeps only those windows whose pattern it recognises.
    if not any(map(_has_window, _paged_attentions(name, graph, config))):
        limits += filter(None, [sliding_window(config), getattr(config, "attention_chunk_size", None)])
    rope = getattr(config, "rope_parameters", None) or {}
    # Past this length the whole batch gets other frequencies, so a row would depend on its neighbours.
    if rope.get("rope_type") == "longrope":
        limits.append(rope["original_max_position_embeddings"])
    return min(limits)


def check_attention(name: str, config: Config) -> None:
    """Refuses what the configuration alone shows that paged attention cannot serve."""
    if config.model_type in ("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm"):
        raise ModelError(f"{name} is a {config.model_type}, which has no attention; use a transformer")
    if getattr(config, "use_bidirectional_attention", None) is True:
        raise ModelError(f"{name} attends in both directions; to embed with it, add its sentence-transformers files")
    # Their kernel saves its state only with prefix caching on, which is not known to be safe for a hybrid.
    if "mamba" in (getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()):
        raise ModelError(
            f"{name} has Mamba layers, which openvino-genai computes wrongly; "
            "use a transformer, or a hybrid of the LFM2 or Qwen3-Next family"
        )
    if getattr(config, "attn_logit_softcapping", None):
        raise ModelError(
            f"paged attention cannot cap attention scores as {name}, a {config.model_type}, does; to accept "
            "other answers than the model's own, set attn_logit_softcapping to null in a copy of it"
        )


def _paged_attentions(name: str, graph: ov.Model, config: Config) -> list[ov.Node]:
    if not any("logits" in port.get_names() for port in graph.outputs):
        raise ModelError(
            f"the graph of {name} gives no logits; {_EXPORT_AGAIN} or, if it is for embedding, "
            "add its sentence-transformers files"
        )
    if not graph.get_variables():
        raise ModelError(f"the graph of {name} keeps no cache of its own; {_EXPORT_AGAIN}")
    check_attention(name, config)
    unservable = ModelError(f"paged attention cannot serve {name}, a {config.model_type}; use another model")
    paged = graph.clone()
    try:
        put_on_paged_attention(paged)
    except RuntimeError as error:
        raise unservable from error
    attentions = [node for node in paged.get_ops() if node.get_type_name() == "PagedAttentionExtension"]
    # A recurrent state that the transformation did not turn into a table would be shared by all sequences.
    tables = [port for port in paged.inputs if "_state_table." in port.any_name]
    if not attentions or len(graph.get_variables()) > 2 * len(attentions) + len(tables):
        raise unservable
    return attentions


def _has_window(attention: ov.Node) -> bool:
    window = attention.input_value(_WINDOW_INPUT).node
    return window.get_type_name() != "Constant" or bool(window.data.any())
