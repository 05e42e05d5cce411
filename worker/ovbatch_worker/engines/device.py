"""Where a model runs, and the OpenVINO properties that make it compute as its precision promises."""

import ctypes
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ovbatch_core.constants import Precision
from ovbatch_core.errors import ModelError
from ovbatch_worker.engines.int8_units import has_int8_units
from ovbatch_worker.engines.memory import free_host_memory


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

    def compile(self, graph: Any, properties: dict[str, Any]) -> Any:
        return _core().compile_model(graph, self.name, properties)

    def allocate(self, element_type: Any, shape: Any) -> Any:
        """A tensor in a GPU's own memory, for the models that `compile` made."""
        return _core().get_default_context(self.name).create_tensor(element_type, shape, {})

    def free_memory(self) -> int:
        if self.is_cpu:
            return free_host_memory()
        free = int(self._property("GPU_DEVICE_TOTAL_MEM_SIZE") - sum(self._property("GPU_MEMORY_STATISTICS").values()))
        is_shared = "INTEGRATED" in str(self._property("DEVICE_TYPE"))
        return min(free, free_host_memory()) if is_shared else free

    def arithmetic(self, precision: Precision) -> str:
        """The number type that the model computes in. By default, OpenVINO takes the narrowest that it can."""
        if precision == "exact":
            return "f32"
        capabilities = self._property("OPTIMIZATION_CAPABILITIES")
        return "bf16" if self.is_cpu and "BF16" in capabilities else "f16" if "FP16" in capabilities else "f32"

    def language_properties(self, precision: Precision) -> dict[str, Any]:
        # By default the cache is kept in 8 bits; even 16 move a logprob by more than `exact` allows.
        return self._properties(precision) | {"KV_CACHE_PRECISION": self.arithmetic(precision)}

    def embedding_properties(self, precision: Precision) -> dict[str, Any]:
        return self._properties(precision) | {"PERFORMANCE_HINT": "THROUGHPUT"}

    def _property(self, name: str) -> Any:
        return _core().get_property(self.name, name)

    def _properties(self, precision: Precision) -> dict[str, Any]:
        properties: dict[str, Any] = {"INFERENCE_PRECISION_HINT": self.arithmetic(precision)}
        if precision in ("exact", "half"):
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
        if precision == "int8" and self.is_cpu and not has_int8_units():
            properties["LP_TRANSFORMS_MODE"] = "NO"  # the same rounded values, multiplied in floating point
        if self.is_cpu and self.threads:
            properties["INFERENCE_NUM_THREADS"] = self.threads
        return properties


def present_devices() -> dict[str, str]:
    """Each device's name for --device, with its full name."""
    return {name: _core().get_property(name, "FULL_DEVICE_NAME").strip() for name in _core().available_devices}


def why_no_gpu() -> str:
    if sys.platform == "linux":
        try:
            ctypes.CDLL("libOpenCL.so.1")
        except OSError:
            return f"{_driver_advice()}; the OpenCL loader is missing too (ocl-icd-libopencl1)"
    return _driver_advice()


def _driver_advice() -> str:
    if Path("/dev/dxg").exists():
        return "under WSL, install Intel's Windows driver and, inside Linux, its compute runtime (intel-opencl-icd)"
    nodes = list(Path("/dev/dri").glob("renderD*"))
    if sys.platform == "linux" and not nodes:
        return "there is no /dev/dri, so the machine has no Intel GPU or its driver, or a container was not given it"
    if nodes and not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        return f"this user may not open {nodes[0]}; add it to the group that owns that file, usually render"
    return "OpenVINO needs an Intel GPU with its compute runtime (on Linux, intel-opencl-icd)"


@cache
def _core() -> Any:
    """One for the process: each has a GPU context of its own, and can neither use nor count another's memory."""
    import openvino  # not at the top: the supervising process describes a device without loading OpenVINO

    return openvino.Core()
