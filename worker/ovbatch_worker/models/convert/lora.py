"""Merges a PEFT LoRA adapter into the weights of its base, one tensor at a time."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.architectures import architecture_of
from ovbatch_worker.models.architectures.weights import (
    INDEX_FILE,
    Array,
    Weights,
    as_float32,
    checkpoint_files,
    write_tensors,
)
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.models.sources.files import ADAPTER_CONFIG, read_json

# Any other setting that is switched on makes a variant of LoRA, whose merge would be a different sum.
_PLAIN_SETTINGS = re.compile(
    r"peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode"
    r"|r|lora_(alpha|dropout)|(rank|alpha)_pattern|use_rslora|init_lora_weights|fan_in_fan_out|bias"
    r"|(target|exclude)_modules|modules_to_save|layers_(to_transform|pattern)"
    r"|megatron_core|qalora_group_size|eva_config|runtime_config"
)
# The other initialisations change the base's weights too, and the adapter does not hold that change.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")

_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?P<part>lora_[AB]\.weight|lora_embedding_[AB]|(?:base_layer\.)?(?:weight|bias))"
)
_HEAD = "lm_head.weight"


def merge_adapter(name: str, source: Path, progress: Progress) -> None:
    """Replaces the links to a base and an adapter in the scratch folder `source` with one checkpoint."""
    config = read_json(source / "config.json")
    base_files = checkpoint_files(source)
    if not base_files or config.get("quantization_config"):
        raise ModelError(f"the base of {name} is not plain safetensors; name one that is with --base")
    base = Weights(base_files, progress)
    transposed = architecture_of(config["model_type"]).has_transposed_weights
    adapter = _Adapter(name, source, base.names, transposed=transposed)

    origins = {tensor: tensor for tensor in base.names}
    table = next((tensor for tensor in base.names if re.search(r"(embed_tokens|wte)\.weight$", tensor)), "")
    if table and _HEAD not in origins and adapter.changes.keys() & {table, _HEAD}:
        # PEFT adapts the embeddings and the head separately, even where they are tied.
        origins[_HEAD], config["tie_word_embeddings"] = table, False
    if unmatched := adapter.changes.keys() - origins.keys():
        raise adapter.mismatch(min(unmatched))

    progress.begin("merging the adapter", base.byte_count)
    parts = {tensor: f"merged-{number}.safetensors" for number, tensor in enumerate(origins)}
    for tensor, origin in origins.items():
        merged = adapter.apply(tensor, adapter.base_of(origin, base))
        write_tensors(source / parts[tensor], {tensor: merged})
        if tensor == table:
            config["vocab_size"] = len(merged)

    for link in [*base_files, source / INDEX_FILE, source / "config.json", *source.glob("adapter_*")]:
        link.unlink(missing_ok=True)
    (source / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": parts}))
    (source / "config.json").write_text(json.dumps(config, indent=2))


class _Adapter:
    def __init__(self, name: str, source: Path, base_names: Collection[str], *, transposed: bool) -> None:
        self._name, self._transposed = name, transposed
        self._settings = _plain_settings(name, source)
        self._weights = Weights([source / "adapter_model.safetensors"])
        self._modules: dict[str, str] = {}
        self.changes: dict[str, dict[str, str]] = defaultdict(dict)
        for stored in self._weights.names:
            if not (found := _TENSOR_NAME.fullmatch(stored)):
                raise ModelError(f"{name} holds {stored}, which plain LoRA does not; merge it with PEFT")
            role = "bias" if found["part"].endswith("bias") else "weight"
            tensor = _name_in_base(f"{found['module']}.{role}", base_names)
            self.changes[tensor][found["part"].replace("bias", "weight")] = stored
            self._modules[tensor] = found["module"]

    def base_of(self, tensor: str, base: Weights) -> Array:
        """The adapter brings its own copy of a layer whose size or bias changed in training."""
        stored = self.changes.get(tensor, {}).get("base_layer.weight")
        return self._weights.read(stored) if stored else base.read(tensor)

    def apply(self, tensor: str, array: Array) -> Array:
        parts = {part: self._weights.read(stored) for part, stored in self.changes.get(tensor, {}).items()}
        array = parts.get("weight", parts.get("base_layer.weight", array))
        if "lora_A.weight" in parts:
            down, up = parts["lora_A.weight"], parts["lora_B.weight"]
            transposed = self._transposed and tensor != _HEAD
        elif "lora_embedding_A" in parts:
            down, up, transposed = parts["lora_embedding_A"], parts["lora_embedding_B"], True
        else:
            return array
        change = as_float32(up) @ as_float32(down) * self._scale(self._modules[tensor], rank=len(down))
        change = change.T if transposed else change
        if change.shape != array.shape:
            raise self.mismatch(tensor)
        # The sum stays in float32: rounding it to 16 bits would lose much of a small change.
        merged: Array = as_float32(array) + change
        return merged

    def mismatch(self, tensor: str) -> ModelError:
        return ModelError(f"{self._name} does not fit its base at {tensor}; name the right base with --base")

    def _scale(self, module: str, rank: int) -> float:
        patterns = self._settings.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha: float = next(own, self._settings["lora_alpha"])
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)


def _plain_settings(name: str, source: Path) -> dict[str, Any]:
    settings: dict[str, Any] = read_json(source / ADAPTER_CONFIG)
    remedy = "merge it with PEFT, and name the merged folder"
    if settings.get("peft_type") != "LORA":
        raise ModelError(f"{name} is an adapter of type {settings.get('peft_type')}, not LORA; {remedy}")
    variants = [key for key, value in settings.items() if value and not _PLAIN_SETTINGS.fullmatch(key)]
    if settings.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS:
        variants.append("init_lora_weights")
    if variants:
        raise ModelError(f"{name} is a variant of LoRA ({variants[0]}={settings[variants[0]]!r}); {remedy}")
    return settings


def _name_in_base(tensor: str, base_names: Collection[str]) -> str:
    """One checkpoint may have a prefix such as "model." in its names where the other has none."""
    candidates = [tensor, tensor.partition(".")[2], *(n for n in base_names if n.partition(".")[2] == tensor)]
    return next((candidate for candidate in candidates if candidate in base_names), tensor)
