"""sentence-transformers, which sorts by length itself."""

from importlib.metadata import version

import numpy as np
from sentence_transformers import SentenceTransformer

from benchmarks.contenders import Row, Setup


class Contender:
    version = f"sentence-transformers {version('sentence-transformers')}, torch {version('torch')}"

    def __init__(self, setup: Setup) -> None:
        dtype = "bfloat16" if setup.is_half else "float32"
        self._model = SentenceTransformer(setup.model, device="cpu", model_kwargs={"dtype": dtype})

    def embed(self, rows: list[Row], size: int) -> np.ndarray:
        return self._model.encode([row["text"] for row in rows], batch_size=size)
