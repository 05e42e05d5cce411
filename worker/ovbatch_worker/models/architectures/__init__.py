"""The table of architectures. Each module beside it builds one family's OpenVINO graph straight from safetensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import openvino as ov

from ovbatch_worker.models.architectures import bert, gpt2, llama
from ovbatch_worker.models.architectures.layers import Config
from ovbatch_worker.models.architectures.weights import Weights
from ovbatch_worker.models.prepared import Kind


@dataclass(frozen=True)
class Architecture:
    build: Callable[[Config, Weights, Kind], ov.Model] | None = None  # without one, optimum-intel exports the model
    has_transposed_weights: bool = False  # its linear layers are stored as [inputs, outputs]
    unused_positions: int = 0  # RoBERTa counts positions from after the padding token's id


# By the `model_type` in config.json.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "qwen2"), Architecture(llama.build)),
    "qwen3": Architecture(partial(llama.build, qk_norm=True)),
    "smollm3": Architecture(partial(llama.build, has_nope_layers=True)),
    "gpt2": Architecture(gpt2.build, has_transposed_weights=True),
    "bert": Architecture(lambda config, weights, kind: bert.Bert(config, kind).build(weights)),
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert", "mpnet"), Architecture(unused_positions=2)),
}


def architecture_of(model_type: str) -> Architecture:
    return ARCHITECTURES.get(model_type, Architecture())
