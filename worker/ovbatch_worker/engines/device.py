"""Where a model runs, and the OpenVINO properties that make it compute as its precision promises."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from ovbatch_worker.models.prepared import Precision


@dataclass(frozen=True)
class Device:
    name: str = "CPU"
    threads: int | None = None  # all of the processors that the process may use
    cache_gb: float | None = None  # for each engine; chosen from the free memory

    @property
    def is_cpu(self) -> bool:
        return self.name == "CPU"

    @property
    def pipeline_block_size(self) -> int:
        """The pipeline does not tell its block size; these are the numbers in its source."""
        return 32 if self.is_cpu else 16

    def arithmetic(self, precision: Precision) -> str:
        """The number type that the model computes in. Left alone, OpenVINO takes the narrowest that it can."""
        if precision == "exact":
            return "f32"
        capabilities = _capabilities(self.name)
        return "bf16" if self.is_cpu and "BF16" in capabilities else "f16" if "FP16" in capabilities else "f32"

    def language_properties(self, precision: Precision) -> dict[str, Any]:
        # By default the cache is kept in 8 bits; even 16 move a logprob by more than `exact` allows.
        return self._properties(precision) | {"KV_CACHE_PRECISION": self.arithmetic(precision)}

    def embedding_properties(self, precision: Precision) -> dict[str, Any]:
        return self._properties(precision) | {"PERFORMANCE_HINT": "THROUGHPUT"}

    def _properties(self, precision: Precision) -> dict[str, Any]:
        properties: dict[str, Any] = {"INFERENCE_PRECISION_HINT": self.arithmetic(precision)}
        if precision in ("exact", "half"):
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
        if self.is_cpu and self.threads:
            properties["INFERENCE_NUM_THREADS"] = self.threads
        return properties


@cache
def _capabilities(device: str) -> tuple[str, ...]:
    import openvino  # not at the top: the supervising process describes a device without loading OpenVINO

    return tuple(openvino.Core().get_property(device, "OPTIMIZATION_CAPABILITIES"))
