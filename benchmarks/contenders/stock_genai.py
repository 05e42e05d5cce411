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

from benchmarks.contenders import (
    GENERATED_TOKENS,
    MAX_EXTRACTED_TOKENS,
    SCHEMA,
    TOPICS,
    Row,
    Setup,
    first_tokens,
    sequences,
)

_CACHE_BLOCKS = 1500
_STEP_TOKENS = 512
_PATTERNS = {"string": r'"([^"\\\x00-\x1f]|\\["\\/bfnrt])*"', "boolean": "(true|false)"}


def exported(setup: Setup) -> Path:
    weights = "int8" if setup.precision == "int8" else "fp32"
    folder = setup.converted(f"openvino-{weights}")
    if not (folder / "openvino_tokenizer.xml").exists():
        task = "feature-extraction" if setup.kind == "embed" else "text-generation-with-past"
        command = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "--model", setup.model]
        options = ["--task", task, "--library", "transformers", "--weight-format", weights]
        subprocess.run([*command, *options, folder], check=True)
    return folder


def properties(setup: Setup) -> dict[str, str]:
    if setup.variant == "vnni":
        # OpenVINO rounds activations to 8 bits only from float32. Groups of 64 are faster than its default of 32.
        return {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "64"}
    if setup.precision == "int8":
        return {}
    number = "bf16" if setup.precision == "half" else "f32"
    return {"INFERENCE_PRECISION_HINT": number, "KV_CACHE_PRECISION": number}


def _schema_as_regex() -> str:
    """Given the schema itself, it lets the model indent the answer, which takes more tokens than the others need."""
    values = {
        name: _PATTERNS[value["type"]] if "type" in value else f'"({"|".join(value["enum"])})"'
        for name, value in SCHEMA["properties"].items()
    }
    return r"\{" + ", ".join(f'"{name}": {value}' for name, value in values.items()) + r"\}"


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
        scheduling.enable_prefix_caching = setup.kind != "score"  # with it, echo skips the cached tokens
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", properties(setup))
        self._request_count = 0

    def score(self, rows: list[Row], size: None) -> list[float]:
        asked = sequences(rows, lambda text: self._tokenizer.encode(text).ids)
        handles = [self._add(tokens, echo=True, max_new_tokens=0) for tokens, _ in asked]
        outputs = zip(self._finish(handles), asked, strict=True)
        return [sum(output.generated_log_probs[context:]) for output, (_, context) in outputs]

    def label(self, rows: list[Row], size: int) -> list[str]:
        """It cannot choose among tokens, but the first token under a pattern tells the label.

        The pattern also allows a label's first letters, or only the space before it. So those tokens are made stop
        tokens, which it does not choose before `min_new_tokens`.
        """
        pattern = genai.StructuredOutputConfig(regex=f" ({'|'.join(TOPICS)})")
        parts = self._tokenizer.encode_batch([f" {topic[:end]}" for topic in TOPICS for end in range(len(topic))])
        firsts = first_tokens(lambda text: self._tokenizer.encode(text).ids)
        options = {"stop_token_ids": {part.ids[0] for part in parts} - set(firsts), "min_new_tokens": 1}
        starts = self._greedy(rows, "context", size, max_new_tokens=1, structured_output_config=pattern, **options)
        return [next(topic for topic in TOPICS if topic.startswith(start.strip())) for start in starts]

    def generate(self, rows: list[Row], size: int) -> list[str]:
        return self._greedy(rows, "prompt", size, max_new_tokens=GENERATED_TOKENS, ignore_eos=True)

    def extract(self, rows: list[Row], size: int) -> list[str]:
        pattern = genai.StructuredOutputConfig(regex=_schema_as_regex())
        return self._greedy(rows, "prompt", size, max_new_tokens=MAX_EXTRACTED_TOKENS, structured_output_config=pattern)

    def embed(self, rows: list[Row], size: int) -> list[list[float]]:
        texts = sorted((row["text"] for row in rows), key=len)
        batches = (self._pipeline.embed_documents(texts[at : at + size]) for at in range(0, len(texts), size))
        vectors = dict(zip(texts, (vector for batch in batches for vector in batch), strict=True))
        return [vectors[row["text"]] for row in rows]

    def _greedy(self, rows: list[Row], field: str, size: int, **options: object) -> list[str]:
        """The first `size` prompts go in alone, so that the others find their common prefix in the cache."""
        handles = []
        for row in rows:
            handles.append(self._add(self._tokenizer.encode(row[field]).ids, **options))
            while len(handles) <= size and not handles[-1].can_read():
                self._pipeline.step()
        return self._tokenizer.decode_batch([output.generated_ids for output in self._finish(handles)])

    def _add(self, tokens: list[int], **options: object) -> GenerationHandle:
        self._request_count += 1
        prompt = ov.Tensor(np.array([tokens], np.int64))
        return self._pipeline.add_request(self._request_count, prompt, genai.GenerationConfig(**options))

    def _finish(self, handles: list[GenerationHandle]) -> list[GenerationOutput]:
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
        return [handle.read_all()[0] for handle in handles]
