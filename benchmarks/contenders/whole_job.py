"""ovbatch: a durable job, from ingest to a Parquet file."""

from contextlib import ExitStack
from importlib.metadata import version

import numpy as np
import pyarrow as pa

import ovbatch
from benchmarks.contenders import GENERATED_TOKENS, MAX_EXTRACTED_TOKENS, SCHEMA, TOPIC_QUESTION, TOPICS, Row, Setup


class Contender(ExitStack):
    version = f"ovbatch {version('ovbatch')}, OpenVINO {version('openvino')}"

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._setup = setup
        self._client = self.enter_context(ovbatch.Client())

    def score(self, rows: list[Row], size: None) -> list[float]:
        return self._run(rows, "choice_logprobs").flatten().to_pylist()

    def label(self, rows: list[Row], size: None) -> list[str]:
        texts = [{"text": row["text"]} for row in rows]
        return self._run(texts, "label", question=TOPIC_QUESTION, labels=TOPICS).to_pylist()

    def generate(self, rows: list[Row], size: None) -> list[str]:
        return self._run(rows, "completion", max_tokens=GENERATED_TOKENS, ignore_eos=True).to_pylist()

    def extract(self, rows: list[Row], size: None) -> list[str | None]:
        answers = {"type": "json_schema", "json_schema": {"name": "facts", "schema": SCHEMA}}
        return self._run(rows, "completion", max_tokens=MAX_EXTRACTED_TOKENS, response_format=answers).to_pylist()

    def embed(self, rows: list[Row], size: None) -> np.ndarray:
        return self._run(rows, "embedding").flatten().to_numpy().reshape(len(rows), -1)

    def rerank(self, rows: list[Row], size: None) -> list[float]:
        return self._run(rows, "scores").flatten().to_pylist()

    def classify(self, rows: list[Row], size: None) -> list[list[float]]:
        return [list(each.values()) for each in self._run(rows, "probabilities").to_pylist()]

    def _run(self, rows: list[Row], column: str, **defaults: object) -> pa.Array:
        job = self._client.submit(rows, model=self._setup.model, precision=self._setup.precision, **defaults)
        return self._client.results(self._client.wait(job))[column].combine_chunks()
