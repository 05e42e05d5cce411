"""All that differs between the CPU and a GPU: number types, memory, and the size of a step."""

import os
import sys
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from ovbatch_core.constants import Precision
from ovbatch_core.errors import ModelError
from ovbatch_worker.engines.gpu_driver import why_no_gpu
from ovbatch_worker.engines.host_memory import free_host_memory
from ovbatch_worker.engines.int8_units import fit_to_device, has_int8_units

if TYPE_CHECKING:
    from ovbatch_worker.models.prepared import PreparedModel

# A cancel, a stop and a direct request each wait for the step under way, so a step should take about two seconds.
_STEP_FLOPS_PER_THREAD = 100e9
_MIN_STEP_TOKENS = 128  # with fewer, the matrix products wait for the weights
_MAX_STEP_TOKENS = 512  # more is no faster
_MAX_PADDED_PARAMETERS = 500e6
_MAX_UNFUSED_TOKENS = 512  # attention in parts holds a score for every pair of tokens
_QUANTISED_BYTES = 1.5  # for each weight: more than 8 bits with their scales, and less than 16


@dataclass(frozen=True)
class Device:
    name: str = "CPU"
    threads: int | None = None  # all of the processors that the process may use
    cache_gb: float | None = None  # for each engine; chosen from the free memory

    @property
    def is_cpu(self) -> bool:
        return self.name == "CPU"

    @property
    def thread_count(self) -> int:
        usable = os.cpu_count() or 1
        if sys.platform == "linux":
            usable = len(os.sched_getaffinity(0))
        return min(self.threads or usable, usable)

    @property
    def pipeline_block_size(self) -> int:
        """The pipeline does not tell its block size; these are the numbers in its source."""
        return 32 if self.is_cpu else 16

    @property
    def identity(self) -> str:
        """Changes with the hardware and with OpenVINO's version."""
        plugins = _core().get_versions(self.name).values()
        return f"{self._property('FULL_DEVICE_NAME')} {[plugin.build_number for plugin in plugins]}"

    @property
    def description(self) -> str:
        """For a bug report."""
        if self.is_cpu:
            facts = [f"{self.thread_count} threads"]
        else:
            facts = [
                self._property("DEVICE_ARCHITECTURE").removeprefix("GPU: "),
                f"{self._property('GPU_EXECUTION_UNITS_COUNT')} execution units",
                f"at most {self._property('GPU_DEVICE_MAX_ALLOC_MEM_SIZE') / 1e9:.1f} GB in one allocation",
            ]
        name, capabilities = self._property("FULL_DEVICE_NAME").strip(), self._property("OPTIMIZATION_CAPABILITIES")
        return ", ".join([name, *facts, f"{self.free_memory() / 1e9:.1f} GB free", " ".join(capabilities)])

    def check_present(self) -> None:
        if self.is_cpu:
            return
        present = present_devices()
        is_gpu = self.name.partition(".")[0] == "GPU"
        # One GPU is listed as GPU and several as GPU.0, GPU.1; both names mean the first.
        if not is_gpu or self.name.removesuffix(".0") not in {name.removesuffix(".0") for name in present}:
            listing = ", ".join(f"{name} ({full_name})" for name, full_name in present.items())
            has_gpu = any(name.startswith("GPU") for name in present)
            cause = "use CPU or GPU" if not is_gpu else "use one of them" if has_gpu else why_no_gpu()
            raise ModelError(f"ovbatch cannot run on {self.name}; this machine has {listing}; {cause}")

    def step_tokens(self, parameter_count: int) -> int:
        if not self.is_cpu:
            return _MAX_STEP_TOKENS
        affordable = self.thread_count * _STEP_FLOPS_PER_THREAD // (2 * parameter_count)
        return min(max(int(affordable), _MIN_STEP_TOKENS), _MAX_STEP_TOKENS)

    def step_multiple(self, model: "PreparedModel") -> int:
        """What a step's tokens are padded to a multiple of. Each change of their number costs OpenVINO 10 to 30 ms,
        which in bf16 is far more than a few tokens of a small model do."""
        is_small = model.parameter_count <= _MAX_PADDED_PARAMETERS
        return 16 if is_small and self.arithmetic(model.precision) == "bf16" else 1

    def batch_shape(self, texts: int, length: int, max_length: int, precision: Precision) -> tuple[int, int]:
        """What an encoder's batch is padded to. Kernels are compiled for each new shape, on a GPU and in a CPU's bf16.
        A GPU keeps only 300 of them."""
        multiple = 1
        if not self.is_cpu:
            texts, multiple = 1 << (texts - 1).bit_length(), 16
        elif self.arithmetic(precision) == "bf16":
            multiple = 1 << (length // 16).bit_length()  # eight lengths between one power of two and the next
        return texts, max(length, min(length + -length % multiple, max_length))

    def compile(self, graph: Any, properties: dict[str, Any]) -> Any:
        fit_to_device(graph, is_cpu=self.is_cpu)
        return _core().compile_model(graph, self.name, properties)

    def allocate(self, element_type: Any, shape: Any) -> Any:
        """A tensor in the device's own memory, for the models that `compile` made. A GPU's is a RemoteTensor."""
        import openvino

        if self.is_cpu:
            return openvino.Tensor(element_type, shape)
        return _core().get_default_context(self.name).create_tensor(element_type, shape, {})

    def free_memory(self) -> int:
        if self.is_cpu:
            return free_host_memory()
        # The plugin counts only what this Core took: nothing of other programs, nor of openvino-genai's own Core.
        total, taken = self._property("GPU_DEVICE_TOTAL_MEM_SIZE"), self._property("GPU_MEMORY_STATISTICS")
        if "INTEGRATED" in str(self._property("DEVICE_TYPE")):
            return min(int(total - sum(taken.values())), free_host_memory())
        return int(total - sum(size for kind, size in taken.items() if kind != "usm_host"))

    def weight_bytes(self, model: "PreparedModel") -> int:
        """What the weights take in an engine. A GPU converts all but quantised ones to the type of its arithmetic."""
        if self.is_cpu:
            return model.weight_bytes
        stored = model.stored_bytes / max(model.parameter_count, 1)
        each = stored if stored < _QUANTISED_BYTES else self.number_bytes(model.precision)
        # A head that shares the table of embeddings gets a copy of it.
        return int(each * (model.parameter_count + model.vocabulary_size * model.width * (model.kind == "language")))

    def number_bytes(self, precision: Precision) -> int:
        return 4 if self.arithmetic(precision) == "f32" else 2

    def arithmetic(self, precision: Precision) -> str:
        """The number type that the model computes in. By default, OpenVINO takes the narrowest that it can."""
        if precision == "exact":
            return "f32"
        capabilities = self._property("OPTIMIZATION_CAPABILITIES")
        return "bf16" if self.is_cpu and "BF16" in capabilities else "f16" if "FP16" in capabilities else "f32"

    def language_properties(self, model: "PreparedModel") -> dict[str, Any]:
        # By default the cache is kept in 8 bits; even 16 move a logprob by more than `exact` allows.
        return self._model_properties(model) | {"KV_CACHE_PRECISION": self.arithmetic(model.precision)}

    def embedding_properties(self, model: "PreparedModel") -> dict[str, Any]:
        properties = self._model_properties(model) | {"PERFORMANCE_HINT": "THROUGHPUT"}
        if not self.is_cpu:
            # With several streams, the GPU's plugin gives wrong vectors, and no error, to a request that is used again.
            properties["NUM_STREAMS"] = "1"
        elif self.arithmetic(model.precision) == "bf16" and model.max_length <= _MAX_UNFUSED_TOKENS:
            # Fused attention is compiled for each new length, and in bf16 is slower than its parts.
            properties["SNIPPETS_MODE"] = "DISABLE"
        return properties

    def _model_properties(self, model: "PreparedModel") -> dict[str, Any]:
        # The table of embeddings is the largest tensor. Lifting the limit can slow all kernels, so only if need be.
        table_bytes = 4 * model.vocabulary_size * model.width
        is_too_large = not self.is_cpu and table_bytes > self._property("GPU_DEVICE_MAX_ALLOC_MEM_SIZE")
        return self._properties(model.precision) | ({"GPU_ENABLE_LARGE_ALLOCATIONS": True} if is_too_large else {})

    def _property(self, name: str) -> Any:
        return _core().get_property(self.name, name)

    def _properties(self, precision: Precision) -> dict[str, Any]:
        properties: dict[str, Any] = {"INFERENCE_PRECISION_HINT": self.arithmetic(precision)}
        if precision in ("exact", "half"):
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
        if precision == "int8" and self.is_cpu and not has_int8_units():
            properties["LP_TRANSFORMS_MODE"] = "NO"  # the pipeline reads the graph itself, and must not saturate
        if self.is_cpu and self.threads:
            properties["INFERENCE_NUM_THREADS"] = self.threads
        return properties


def present_devices() -> dict[str, str]:
    """Each device's name for --device, with its full name."""
    return {name: _core().get_property(name, "FULL_DEVICE_NAME").strip() for name in _core().available_devices}


@cache
def _core() -> Any:
    """One for the process: each has a GPU context of its own, and can neither use nor count another's memory."""
    import openvino  # not at the top: the supervising process describes a device without loading OpenVINO

    return openvino.Core()
