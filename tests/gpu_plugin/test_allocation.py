"""Runs first: a model that lifts the limit on allocations lifts it for the process, until the next one compiles."""

import openvino as ov

from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.memory import MemoryBudget, MemoryNeeds


def test_a_cache_above_the_largest_allocation_is_halved():
    gpu = Device("GPU")
    needs = MemoryNeeds(0, 4096, cache_tokens=12_000)
    tensor = MemoryBudget(gpu.free_memory).load(
        "key", needs, lambda tokens: gpu.allocate(ov.Type.f32, ov.Shape([tokens, 1024]))
    )
    assert list(tensor.get_shape()) == [3_000, 1024]
