"""One model's engines. Each holds its own copy of the weights, so each is loaded only when a task needs it."""

from collections.abc import Hashable
from functools import cached_property, partial
from typing import Any, Literal

from ovbatch_core.errors import ModelError
from ovbatch_worker.engines.base import EmbeddingTask, Engine, Task
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.embedding import EmbeddingEngine
from ovbatch_worker.engines.genai.engine import TOKENS_PER_STATE, PipelineEngine
from ovbatch_worker.engines.genai.support import suits_pipeline
from ovbatch_worker.engines.language.engine import PrefixCacheEngine
from ovbatch_worker.engines.language.grammar import GrammarCompiler
from ovbatch_worker.engines.language.graph_split import Graphs, body_and_head, keep_weights_in_16_bits
from ovbatch_worker.engines.language.model_runner import ModelRunner
from ovbatch_worker.engines.memory import DEFAULT_CACHE_TOKENS, STEP_BYTES, MemoryBudget, MemoryNeeds
from ovbatch_worker.engines.stopping import Vocabulary
from ovbatch_worker.models.prepared import GRAPH_FILE, PreparedModel
from ovbatch_worker.models.tokenizer import Tokenizer

EngineKind = Literal["embedding", "pipeline", "prefix_cache"]


def engine_kind(task: Task) -> EngineKind:
    if isinstance(task, EmbeddingTask):
        return "embedding"
    return "pipeline" if suits_pipeline(task) and not task.avoids_pipeline else "prefix_cache"


class ModelEngines:
    def __init__(self, model: PreparedModel, device: Device, budget: MemoryBudget | None = None) -> None:
        self.model = model
        self.device = device
        self._graphs: Graphs | None = None  # read ahead of the engine that compiles them
        self.build_count = 0
        self._has_unloaded_pipeline = False
        self._budget = budget or MemoryBudget(device.free_memory)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model)

    def load_tokenizer(self) -> Tokenizer:
        """For a caller that has time now, or that must know of a fault before any row runs."""
        return self.tokenizer

    def read_graphs(self, *, keep_16_bit: bool) -> None:
        """The part of loading the prefix cache engine that holds the GIL. Compiling does not."""
        self._graphs = self._take_graphs()
        for graph in self._graphs if keep_16_bit else ():
            keep_weights_in_16_bits(graph)

    @property
    def has_ample_memory(self) -> bool:
        """Whether an engine would get its full cache even if the process took much more for other things."""
        return self.device.free_memory() > 2 * self._needs().bytes_with(DEFAULT_CACHE_TOKENS)

    def is_loaded(self, kind: EngineKind) -> bool:
        return self._budget.find(self._key(kind)) is not None

    def unload_idle_pipeline(self) -> None:
        """Only once: if it is loaded again, direct requests or seeded rows need it, and will again."""
        self._has_unloaded_pipeline = self._has_unloaded_pipeline or self._budget.unload_if_idle(self._key("pipeline"))

    def get(self, kind: EngineKind) -> Engine[Any]:
        """For a caller that has no other engine busy."""
        engine = self.get_if_room(kind)
        assert engine is not None
        return engine

    def get_if_room(self, kind: EngineKind) -> Engine[Any] | None:
        """Do not keep the engine while it is idle: the budget may drop it to make room for another."""
        if self.model.state_values:
            kind = "pipeline"  # which refuses the tasks that it cannot run
        key = self._key(kind)
        try:
            return self._budget.find(key) or self._budget.load(key, self._needs(), partial(self.build, kind))
        except ModelError:
            raise
        except Exception as error:
            # Whatever the cause, another try would compile the model only to fail again.
            cause = str(error).strip().rpartition("\n")[2]
            if not isinstance(error, MemoryError | RuntimeError):
                cause = f"{type(error).__name__}: {cause}"
            message = f"OpenVINO cannot load the model on {self.device.name}: {cause or 'out of memory'}"
            raise ModelError(message) from error

    def build(self, kind: EngineKind, cache_tokens: int) -> Engine[Any]:
        self.build_count += 1
        model, step = self.model, self.device.step_tokens(self.model.parameter_count)
        if kind == "embedding":
            return EmbeddingEngine(model, self.device)
        if kind == "pipeline":
            return PipelineEngine(model, self.device, self._vocabulary(), cache_tokens, step)
        runner, vocabulary = ModelRunner(self._take_graphs(), model, self.device, cache_tokens), self._vocabulary()
        return PrefixCacheEngine(runner, vocabulary, GrammarCompiler(vocabulary, self.tokenizer), step)

    def _take_graphs(self) -> Graphs:
        graphs, self._graphs = self._graphs, None
        return graphs or body_and_head(self.model.folder / GRAPH_FILE, self.model.architecture)

    def _key(self, kind: EngineKind) -> Hashable:
        return self.model.folder, self.model.precision, kind

    def _vocabulary(self) -> Vocabulary:
        model, tokenizer = self.model, self.tokenizer
        return Vocabulary(model.vocabulary_size, tokenizer.token_bytes, model.end_tokens, tokenizer.special_tokens)

    def _needs(self) -> MemoryNeeds:
        model, cache_gb = self.model, self.device.cache_gb
        number_bytes = self.device.number_bytes(model.precision)
        token_bytes = model.kv_values_per_token * number_bytes + 4 * model.state_values // TOKENS_PER_STATE
        chosen = max(1, int(cache_gb * 1e9 / token_bytes)) if cache_gb and token_bytes else None
        return MemoryNeeds(self.device.weight_bytes(model) + STEP_BYTES, token_bytes, chosen)
