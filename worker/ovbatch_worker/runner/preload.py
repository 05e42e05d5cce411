"""Compiles a model while the command that started the runner still reads its input."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.loader import EngineKind, ModelEngines
from ovbatch_worker.engines.memory import MemoryBudget
from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.process.config import Preload


class Preloader:
    def __init__(self, preload: Preload) -> None:
        self.budget = MemoryBudget(preload.device.free_memory)
        self._engines = ModelEngines(preload.model, preload.device, self.budget)
        self._thread = ThreadPoolExecutor()
        # The job meets any fault again when it loads the engine, and reports it.
        with suppress(Exception):
            # Short memory is shared out only after the runner's imports have taken theirs.
            if self._engines.has_ample_memory:
                self._start(preload)

    def engines_for(self, model: PreparedModel, device: Device) -> ModelEngines | None:
        """None unless it is the model that was preloaded. Either way the budget is free to use once this returns."""
        if is_preloaded := (model, device) == (self._engines.model, self._engines.device):
            self._engines.load_tokenizer()
        self._thread.shutdown()
        return self._engines if is_preloaded else None

    def _start(self, preload: Preload) -> None:
        language: EngineKind = "prefix_cache" if preload.avoids_pipeline else "pipeline"
        kind = language if preload.model.kind == "language" else "embedding"
        if kind == "prefix_cache":
            self._engines.read_graphs(keep_16_bit=preload.keeps_16_bit)
        self._thread.submit(self._engines.get, kind)
