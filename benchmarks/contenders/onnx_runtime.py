"""ONNX Runtime, on batches of about `size` tokens in the order of their lengths."""

import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Encoding, Tokenizer

from benchmarks.contenders import CORES, MAX_CLASSIFIER_TOKENS, PEERS, Row, Setup, pairs

_MAX_EMBEDDED_TOKENS = 256


def _graph_and_tokenizer(setup: Setup) -> tuple[str, str]:
    if setup.kind == "embed":
        graph = hf_hub_download(f"Xenova/{setup.model.rpartition('/')[2]}", "onnx/model.onnx")
        return graph, hf_hub_download(setup.model, "tokenizer.json")
    folder = setup.converted("onnx")
    if not (folder / "model.onnx").exists():
        python = PEERS.with_name(".venv-peers") / "bin/python"
        subprocess.run([python, "-m", "benchmarks.contenders.onnx_export", setup.model, folder], check=True)
    return str(folder / "model.onnx"), str(folder / "tokenizer.json")


def _in_8_bits(graph: str, setup: Setup) -> str:
    """Its documentation advises dynamic quantisation for transformers, and 7-bit weights where there is no VNNI."""
    if not (quantised := setup.converted("int8.onnx")).exists():
        from onnxruntime.quantization import quantize_dynamic

        saturates = "vnni" not in Path("/proc/cpuinfo").read_text()
        quantize_dynamic(graph, quantised, per_channel=True, reduce_range=saturates)
    return str(quantised)


class Contender:
    version = f"onnxruntime {onnxruntime.__version__}"

    def __init__(self, setup: Setup) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORES
        graph, tokenizer = _graph_and_tokenizer(setup)
        if setup.precision == "int8":
            graph = _in_8_bits(graph, setup)
        self._session = onnxruntime.InferenceSession(graph, options)
        self._tokenizer = Tokenizer.from_file(tokenizer)
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MAX_EMBEDDED_TOKENS if setup.kind == "embed" else MAX_CLASSIFIER_TOKENS)

    def embed(self, rows: list[Row], size: int) -> np.ndarray:
        sums = self._run(
            [row["text"] for row in rows], size, lambda states, mask: np.einsum("btw,bt->bw", states, mask)
        )
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def rerank(self, rows: list[Row], size: int) -> np.ndarray:
        return self._run(pairs(rows), size, lambda logits, _: logits[:, 0])

    def classify(self, rows: list[Row], size: int) -> np.ndarray:
        weights = self._run([row["text"] for row in rows], size, lambda logits, _: np.exp(logits))
        return weights / weights.sum(axis=1, keepdims=True)

    def _run(self, inputs: list[Any], size: int, reduce: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """`reduce` gets each batch's output and mask."""
        texts = self._tokenizer.encode_batch_fast(inputs)
        waiting, answers = sorted(range(len(texts)), key=lambda index: -len(texts[index])), {}
        while waiting:
            count = max(1, size // len(texts[waiting[0]]))
            batch, waiting = waiting[:count], waiting[count:]
            answers.update(zip(batch, reduce(*self._infer([texts[index] for index in batch])), strict=True))
        return np.array([answers[index] for index in range(len(texts))])

    def _infer(self, texts: list[Encoding]) -> tuple[np.ndarray, np.ndarray]:
        mask = np.arange(len(texts[0])) < np.array([[len(text)] for text in texts])
        ids, types = np.zeros((2, *mask.shape), np.int64)
        ids[mask] = np.concatenate([text.ids for text in texts])
        types[mask] = np.concatenate([text.type_ids for text in texts])
        arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": types}
        inputs = {each.name: arrays[each.name] for each in self._session.get_inputs()}
        return self._session.run(None, inputs)[0], mask.astype(np.float32)
