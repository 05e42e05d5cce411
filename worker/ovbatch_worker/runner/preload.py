"""Compiles a model while the command that started the runner still reads its input."""

import threading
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
        language: EngineKind = "prefix_cache" if preload.needs_logits else "pipeline"
        kind = language if preload.model.kind == "language" else "embedding"
        self._thread = threading.Thread(target=self._load, args=(kind,), daemon=True)
        self._thread.start()

    def engines_for(self, model: PreparedModel, device: Device) -> ModelEngines | None:
        """None unless it is the model that was preloaded. Either way the budget is free to use once this returns."""
        self._thread.join()
        return self._engines if (model, device) == (self._engines.model, self._engines.device) else None

    def _load(self, kind: EngineKind) -> None:
        with suppress(Exception):  # the job meets the same fault when it loads the engine, and reports it
            # Short memory is shared out only after the runner's imports have taken theirs.
            if self._engines.has_ample_memory:
                self._engines.get(kind)
