"""The table of architectures. The modules beside it build each family's OpenVINO graph straight from safetensors."""

from dataclasses import dataclass

from ovbatch_worker.models.architectures import bert, gpt2, gpt_neox, llama, modernbert
from ovbatch_worker.models.architectures.builder import Builder
from ovbatch_worker.models.architectures.layers import Config
from ovbatch_worker.models.architectures.weights import Unsupported
from ovbatch_worker.models.prepared import Kind


@dataclass(frozen=True)
class Architecture:
    builder: type[Builder] | None = None  # without one, optimum-intel exports the model
    has_transposed_weights: bool = False  # its linear layers are stored as [inputs, outputs]
    unused_positions: int = 0  # RoBERTa counts positions from after the padding token's id


# By the `model_type` in config.json.
ARCHITECTURES = {
    "llama": Architecture(llama.Llama),
    "mistral": Architecture(llama.Mistral),
    "qwen2": Architecture(llama.Qwen2),
    "qwen3": Architecture(llama.Qwen3),
    "smollm3": Architecture(llama.SmolLM3),
    "phi3": Architecture(llama.Phi3),
    "gemma3_text": Architecture(llama.Gemma3),
    "gpt2": Architecture(gpt2.Gpt2, has_transposed_weights=True),
    "gpt_neox": Architecture(gpt_neox.GptNeoX),
    "bert": Architecture(bert.Bert),
    "distilbert": Architecture(bert.DistilBert),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), Architecture(bert.Roberta, unused_positions=2)),
    "mpnet": Architecture(bert.MPNet, unused_positions=2),
    "modernbert": Architecture(modernbert.ModernBert),
}


def architecture_of(model_type: str) -> Architecture:
    return ARCHITECTURES.get(model_type, Architecture())


def builder_for(config: Config, kind: Kind, *, trust_remote_code: bool = False) -> Builder:
    """Raises Unsupported, with the reason, for a model that optimum-intel must export. It needs no weights."""
    if not (builder := architecture_of(config.model_type).builder):
        raise Unsupported(f"the architecture {config.model_type}")
    if trust_remote_code and getattr(config, "auto_map", None):
        raise Unsupported("code of its own")
    if getattr(config, "quantization_config", None):
        raise Unsupported("quantised weights")
    if not getattr(config, "is_causal", True):
        raise Unsupported("attention in both directions")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"layers of type {min(others)}")
    return builder(config, kind)
