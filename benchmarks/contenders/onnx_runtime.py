"""ONNX Runtime, on batches of about `size` tokens in the order of their lengths."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.contenders import CORES, Row, Setup

_MAX_TOKENS = 256


class Contender:
    version = f"onnxruntime {onnxruntime.__version__}"

    def __init__(self, setup: Setup) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORES
        graph = hf_hub_download(f"Xenova/{setup.model.rpartition('/')[2]}", "onnx/model.onnx")
        self._session = onnxruntime.InferenceSession(graph, options)
        self._tokenizer = Tokenizer.from_file(hf_hub_download(setup.model, "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MAX_TOKENS)

    def embed(self, rows: list[Row], size: int) -> list[np.ndarray]:
        texts = [encoding.ids for encoding in self._tokenizer.encode_batch_fast([row["text"] for row in rows])]
        waiting, vectors = sorted(range(len(texts)), key=lambda index: -len(texts[index])), {}
        while waiting:
            count = max(1, size // len(texts[waiting[0]]))
            batch, waiting = waiting[:count], waiting[count:]
            vectors.update(zip(batch, self._pooled([texts[index] for index in batch]), strict=True))
        return [vectors[index] for index in range(len(texts))]

    def _pooled(self, texts: list[list[int]]) -> np.ndarray:
        mask = np.arange(len(texts[0])) < np.array([[len(text)] for text in texts])
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(texts)
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
        sums = np.einsum("btw,bt->bw", self._session.run(None, inputs)[0], mask.astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)
