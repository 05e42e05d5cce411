"""Reads and writes safetensors files, a tensor at a time and in the type that it was published in."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.models.sources.files import read_json

Array = NDArray[Any]

INDEX_FILE = "model.safetensors.index.json"

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# Older checkpoints keep masks and positions beside their weights.
_SUPPORTED_TYPES = {"BF16", "F16", "F32", "BOOL", "U8", "I64"}


class Unsupported(Exception):  # noqa: N818
    """The model uses something that the builders do not know. The message is a noun phrase that names it."""


def as_float32(array: Array) -> Array:
    return array.astype(np.float32, copy=False)


class Weights:
    """A checkpoint's tensors by name."""

    def __init__(self, paths: Sequence[Path], progress: Progress | None = None) -> None:
        self._paths = {name: path for path in paths for name in _open(path).offset_keys()}
        self._progress = progress
        self.names = self._paths.keys()
        self.byte_count = sum(path.stat().st_size for path in paths)

    def read(self, name: str) -> Array:
        if name not in self._paths:
            raise ModelError(f"the checkpoint lacks {name}; check that its weights belong to its config.json")
        # A merged adapter has a file for each tensor, too many to keep open.
        with _open(self._paths[name]) as file:
            if (stored_type := file.get_slice(name).get_dtype()) not in _SUPPORTED_TYPES:
                raise Unsupported(f"weights of type {stored_type}")
            array: Array = file.get_tensor(name)
        if self._progress:
            self._progress.advance(array.nbytes)
        return array

    def stacked(self, names: Sequence[str], axis: int = 0) -> Array:
        arrays = [self.read(name) for name in names]
        if len({array.dtype for array in arrays}) > 1:
            arrays = [as_float32(array) for array in arrays]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)

    def prefix(self, usual: str) -> str:
        """What the body's names start with: a model that was saved without its head has no prefix."""
        return usual if any(name.startswith(usual) for name in self.names) else ""


def checkpoint_files(folder: Path) -> list[Path]:
    index = folder / INDEX_FILE
    if not index.exists():
        return sorted(folder.glob("model*.safetensors"))
    names = sorted(set(read_json(index)["weight_map"].values()))
    if missing := [name for name in names if not (folder / name).exists()]:
        raise ModelError(f"the checkpoint lacks its part {missing[0]}; copy or download it again")
    return [folder / name for name in names]


def write_tensors(path: Path, tensors: Mapping[str, Array]) -> None:
    # The library writes an array's memory as it lies, whatever its strides.
    save_file({name: np.asarray(array, order="C") for name, array in tensors.items()}, path, {"format": "pt"})


def _open(path: Path) -> Any:
    try:
        # Not mapped: the file's pages would count towards the process's memory, on top of the tensors' copies.
        return safe_open(path, "numpy", backend="pread")
    except SafetensorError:
        raise ModelError(f"{path.resolve()} is cut short or is not safetensors; copy or download it again") from None
