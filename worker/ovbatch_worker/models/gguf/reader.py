"""Opens a GGUF file, and gives its metadata and its tensors."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ovbatch_core.errors import ModelError


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: object = None) -> Any:
        # The library slices a memory map for each value, which is slow on a vocabulary and checks no bounds.
        return np.frombuffer(self.data, dtype, int(count), offset)


class GgufFile:
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        try:
            reader = _Reader(path)
            self.metadata: dict[str, Any] = {key: field.contents() for key, field in reader.fields.items()}
        except (ValueError, KeyError, OverflowError) as error:
            raise ModelError(f"{name} is cut short or is not GGUF ({error}); copy or download it again") from None
        self.tensors = {tensor.name: tensor for tensor in reader.tensors}
        if (parts := self.metadata.get("split.count", 1)) > 1:
            raise ModelError(f"{name} is one of {parts} parts; join them with `llama-gguf-split --merge`")

    def __getitem__(self, key: str) -> Any:
        if key not in self.metadata:
            raise ModelError(f"{self.name} lacks {key}; convert it again with a current llama.cpp")
        return self.metadata[key]

    @property
    def parameter_count(self) -> int:
        return sum(tensor.n_elements for tensor in self.tensors.values())

    def unsupported(self, what: str) -> ModelError:
        return ModelError(f"{self.name} {what}; name the original model, in safetensors, instead")
