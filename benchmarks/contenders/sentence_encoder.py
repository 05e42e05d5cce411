"""sentence-transformers, which sorts by length itself."""

from importlib.metadata import version

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks.contenders import Row, Setup, pairs


class Contender:
    version = f"sentence-transformers {version('sentence-transformers')}, torch {version('torch')}"

    def __init__(self, setup: Setup) -> None:
        dtype = "bfloat16" if setup.precision == "half" else "float32"
        loader = SentenceTransformer if setup.kind == "embed" else CrossEncoder
        self._model = loader(setup.model, device="cpu", model_kwargs={"dtype": dtype})

    def embed(self, rows: list[Row], size: int) -> np.ndarray:
        return self._model.encode([row["text"] for row in rows], batch_size=size)

    def rerank(self, rows: list[Row], size: int) -> np.ndarray:
        return self._model.predict(pairs(rows), batch_size=size)

    def classify(self, rows: list[Row], size: int) -> np.ndarray:
        """`predict` takes only pairs, so this is its loop over single texts."""
        order = np.argsort([-len(row["text"]) for row in rows])
        batches = ([rows[index]["text"] for index in order[at : at + size]] for at in range(0, len(rows), size))
        with torch.inference_mode():
            logits = [self._model(self._model.preprocess(batch))["scores"] for batch in batches]
        return torch.cat(logits).float().softmax(-1).numpy()[np.argsort(order)]
