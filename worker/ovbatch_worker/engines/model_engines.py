"""One model's engines. Each holds its own copy of the weights, so each is loaded only when a task needs it."""

from typing import Any, Literal

import psutil

from ovbatch_core.errors import ModelError
from ovbatch_worker.engines.completion import Vocabulary
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.embedding_engine import EmbeddingEngine
from ovbatch_worker.engines.paged_model import PagedModel
from ovbatch_worker.engines.pipeline_engine import PipelineEngine, suits_pipeline
from ovbatch_worker.engines.tasks import EmbeddingTask, Engine, Task
from ovbatch_worker.engines.tree_engine import TreeEngine
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.tokenizer import Tokenizer

EngineKind = Literal["embedding", "pipeline", "tree"]

STEP_TOKENS = 512
_WANTED_CACHE_TOKENS = 48_000


def engine_kind(task: Task) -> EngineKind:
    if isinstance(task, EmbeddingTask):
        return "embedding"
    return "pipeline" if suits_pipeline(task) else "tree"


class ModelEngines:
    def __init__(self, model: PreparedModel, device: Device) -> None:
        self.model = model
        self.device = device
        self.tokenizer = Tokenizer(model)
        self.loaded: dict[EngineKind, Engine[Any]] = {}

    def get(self, kind: EngineKind) -> Engine[Any]:
        if kind not in self.loaded:
            try:
                self.loaded[kind] = self._load(kind)
            except RuntimeError as error:
                cause = str(error).strip().rpartition("\n")[2]
                raise ModelError(f"OpenVINO cannot load the model on {self.device.name}: {cause}") from error
        return self.loaded[kind]

    def _load(self, kind: EngineKind) -> Engine[Any]:
        model, tokenizer = self.model, self.tokenizer
        if kind == "embedding":
            return EmbeddingEngine(model, self.device)
        vocabulary = Vocabulary(
            model.vocabulary_size, tokenizer.token_bytes, model.end_tokens, tokenizer.special_tokens
        )
        if kind == "pipeline":
            return PipelineEngine(model, self.device, vocabulary, self._cache_tokens(), STEP_TOKENS)
        return TreeEngine(PagedModel(model, self.device, self._cache_tokens()), vocabulary, STEP_TOKENS)

    def _cache_tokens(self) -> int:
        token_bytes = self.model.kv_values_per_token * (
            4 if self.device.arithmetic(self.model.precision) == "f32" else 2
        )
        if self.device.cache_gb:
            return max(1, int(self.device.cache_gb * 1e9 / token_bytes))
        return min(_WANTED_CACHE_TOKENS, int(psutil.virtual_memory().available / 4 / token_bytes))
