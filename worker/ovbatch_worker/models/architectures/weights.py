"""Reads and writes safetensors files, a tensor at a time and in the type that it was published in."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ovbatch_core.errors import ModelError
from ovbatch_worker.models.progress import Progress
from ovbatch_worker.models.sources.files import read_json

Array = NDArray[Any]

INDEX_FILE = "model.safetensors.index.json"

# numpy has no bfloat16, which is also why the safetensors library cannot read it without PyTorch.
# Its bits travel as 16-bit integers.
BFLOAT16 = np.dtype("<u2")
_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    # Older checkpoints keep masks and positions beside their weights.
    "BOOL": np.dtype("?"),
    "U8": np.dtype("u1"),
    "I64": np.dtype("<i8"),
}


class Unsupported(Exception):  # noqa: N818
    """The model uses something that the builders do not know. The message is a noun phrase that names it."""


def widened(array: Array) -> Array:
    """The same values as float32."""
    if array.dtype == BFLOAT16:
        return np.left_shift(array, 16, dtype=np.uint32).view(np.float32)
    return array.astype(np.float32, copy=False)


@dataclass(frozen=True)
class _Place:
    path: Path
    offset: int
    size: int
    type: str
    shape: tuple[int, ...]


class Weights:
    """A checkpoint's tensors by name."""

    def __init__(self, paths: Iterable[Path], progress: Progress | None = None) -> None:
        self._places = {name: place for path in paths for name, place in _read_header(path).items()}
        self._progress = progress
        self.names = self._places.keys()
        self.byte_count = sum(place.size for place in self._places.values())

    def read(self, name: str) -> Array:
        if name not in self._places:
            raise ModelError(f"the checkpoint lacks {name}; check that its weights belong to its config.json")
        place = self._places[name]
        if place.type not in _TYPES:
            raise Unsupported(f"weights of type {place.type}")
        # Read, not mapped: the pages of a mapped file would count twice once a tensor is joined to another.
        array = np.fromfile(place.path, _TYPES[place.type], math.prod(place.shape), offset=place.offset)
        if self._progress:
            self._progress.advance(place.size)
        return array.reshape(place.shape)

    def stacked(self, names: Sequence[str], axis: int = 0) -> Array:
        arrays = [self.read(name) for name in names]
        if len({array.dtype for array in arrays}) > 1:
            arrays = [widened(array) for array in arrays]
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
    type_names = {dtype: name for name, dtype in _TYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, array in tensors.items():
        start, end = end, end + array.nbytes
        header[name] = {"dtype": type_names[array.dtype], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in tensors.values():
            array.tofile(file)


def _read_header(path: Path) -> dict[str, _Place]:
    damaged = ModelError(f"{path.resolve()} is cut short or is not safetensors; copy or download it again")
    file_size = path.stat().st_size
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > file_size:
            raise damaged
        try:
            header = json.loads(file.read(start - 8))
        except ValueError:
            raise damaged from None
    header.pop("__metadata__", None)
    places = {}
    for name, entry in header.items():
        first, end = entry["data_offsets"]
        if start + end > file_size:
            raise damaged
        places[name] = _Place(path, start + first, end - first, entry["dtype"], tuple(entry["shape"]))
    return places
