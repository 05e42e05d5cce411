"""openvino-genai's own pipelines, on the graph that optimum-intel exports."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle, GenerationOutput
from tokenizers import Tokenizer

from benchmarks.contenders import GENERATED_TOKENS, Row, Setup, sequences

_CACHE_BLOCKS = 1500
_STEP_TOKENS = 512


def exported(setup: Setup) -> Path:
    folder = setup.converted("openvino")
    if not (folder / "openvino_tokenizer.xml").exists():
        task = "feature-extraction" if setup.kind == "embed" else "text-generation-with-past"
        command = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "--model", setup.model]
        options = ["--task", task, "--library", "transformers", "--weight-format", "fp32"]
        subprocess.run([*command, *options, folder], check=True)
    return folder


def properties(setup: Setup) -> dict[str, str]:
    number = "bf16" if setup.is_half else "f32"
    return {"INFERENCE_PRECISION_HINT": number, "KV_CACHE_PRECISION": number}


class Contender:
    version = f"openvino-genai {version('openvino-genai')}"

    def __init__(self, setup: Setup) -> None:
        folder = exported(setup)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if setup.kind == "embed":
            config = genai.TextEmbeddingPipeline.Config()
            config.pooling_type, config.max_length = genai.TextEmbeddingPipeline.PoolingType.MEAN, 256
            self._pipeline = genai.TextEmbeddingPipeline(folder, "CPU", config, **properties(setup))
            return
        scheduling = genai.SchedulerConfig()
        scheduling.num_kv_blocks, scheduling.max_num_batched_tokens = _CACHE_BLOCKS, _STEP_TOKENS
        scheduling.enable_prefix_caching = setup.kind == "generate"  # with it, echo skips the cached tokens
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties(setup))
        self._request_count = 0

    def score(self, rows: list[Row], size: None) -> list[float]:
        asked = sequences(rows, lambda text: self._tokenizer.encode(text).ids)
        handles = [self._add(tokens, echo=True, max_new_tokens=0) for tokens, _ in asked]
        outputs = zip(self._finish(handles), asked, strict=True)
        return [sum(output.generated_log_probs[context:]) for output, (_, context) in outputs]

    def generate(self, rows: list[Row], size: int) -> list[str]:
        """The first `size` prompts go in alone, so that the others find their common prefix in the cache."""
        handles = []
        for row in rows:
            tokens = self._tokenizer.encode(row["prompt"]).ids
            handles.append(self._add(tokens, max_new_tokens=GENERATED_TOKENS, ignore_eos=True))
            while len(handles) <= size and not handles[-1].can_read():
                self._pipeline.step()
        return self._tokenizer.decode_batch([output.generated_ids for output in self._finish(handles)])

    def embed(self, rows: list[Row], size: int) -> list[list[float]]:
        texts = sorted((row["text"] for row in rows), key=len)
        batches = (self._pipeline.embed_documents(texts[at : at + size]) for at in range(0, len(texts), size))
        vectors = dict(zip(texts, (vector for batch in batches for vector in batch), strict=True))
        return [vectors[row["text"]] for row in rows]

    def _add(self, tokens: list[int], **options: object) -> GenerationHandle:
        self._request_count += 1
        prompt = ov.Tensor(np.array([tokens], np.int64))
        return self._pipeline.add_request(self._request_count, prompt, genai.GenerationConfig(**options))

    def _finish(self, handles: list[GenerationHandle]) -> list[GenerationOutput]:
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        return [handle.read_all()[0] for handle in handles]
