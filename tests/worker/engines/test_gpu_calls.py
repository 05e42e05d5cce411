"""The branch for GPUs, on a stand-in that computes on the CPU and offers only calls that OpenVINO really has."""

import ctypes
import inspect
import re
from dataclasses import replace

import openvino as ov
import pytest
from openvino import properties

from ovbatch_core.errors import ModelError
from ovbatch_worker.engines import device
from ovbatch_worker.engines.accuracy import check_against_cpu, cpu_engines, largest_drift, run_tasks
from ovbatch_worker.engines.base import EmbeddingTask
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.gpu_driver import why_no_gpu
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.models.cache import prepare
from tests.support.tiny_bert import tiny_bert

GPU_PROPERTIES = {
    properties.device.full_name(): "A GPU",
    properties.device.type(): properties.device.Type.DISCRETE,
    properties.device.capabilities(): [properties.device.Capability.FP32],
    properties.intel_gpu.device_total_mem_size(): 2_000_000_000,
    properties.intel_gpu.memory_statistics(): {"usm_device": 500_000_000, "usm_host": 100_000_000},
    "GPU_DEVICE_MAX_ALLOC_MEM_SIZE": 1_000_000_000,
}


class RemoteTensor:
    def __init__(self, remote_tensor, begin, end):
        assert (type(begin), type(end)) == (ov.Coordinate, ov.Coordinate)
        self._host = ov.Tensor(remote_tensor._host, begin, end)

    def get_shape(self):
        return self._host.get_shape()

    def copy_to(self, target_tensor):
        self._host.copy_to(target_tensor._host)


class RemoteContext:
    def create_tensor(self, type, shape, properties):
        assert (isinstance(type, ov.Type), isinstance(shape, ov.Shape), properties) == (True, True, {})
        tensor = RemoteTensor.__new__(RemoteTensor)
        tensor._host = ov.Tensor(type, shape)
        tensor._host.data[:] = 0
        return tensor


class Core:
    _real = ov.Core()

    def get_default_context(self, device_name):
        assert device_name == "GPU"
        return RemoteContext()

    def get_property(self, device_name, property):
        return GPU_PROPERTIES[property] if device_name == "GPU" else self._real.get_property(device_name, property)

    def get_versions(self, device_name):
        return self._real.get_versions("CPU")

    def compile_model(self, model, device_name, properties):
        return self._real.compile_model(model, "CPU", properties)


@pytest.fixture
def gpu(monkeypatch):
    set_tensor = ov.InferRequest.set_tensor
    monkeypatch.setattr(device, "_core", Core)
    monkeypatch.setattr(ov, "RemoteTensor", RemoteTensor)
    monkeypatch.setattr(
        ov.InferRequest,
        "set_tensor",
        lambda request, name, tensor: set_tensor(request, name, getattr(tensor, "_host", tensor)),
    )
    return Device("GPU")


@pytest.mark.parametrize("stand_in", [Core, RemoteContext, RemoteTensor])
def test_each_call_of_the_stand_in_is_one_of_openvinos(stand_in):
    real = getattr(ov._pyopenvino, stand_in.__name__)
    for name, method in inspect.getmembers(stand_in, inspect.isfunction):
        overloads = re.findall(rf"{name}\((self.*)\) ->", getattr(real, name).__doc__)
        assert list(inspect.signature(method).parameters) in [re.findall(r"(\w+): ", each) for each in overloads]


def test_a_language_model_runs_with_its_cache_in_the_devices_memory(gpu, tiny_model, tmp_path, monkeypatch):
    assert gpu.free_memory() == 1_500_000_000
    model = prepare(tiny_model, tmp_path)
    with monkeypatch.context() as broken:
        broken.setattr(RemoteTensor, "copy_to", lambda *_: None)
        with pytest.raises(ModelError, match="GPU differs from the CPU"):
            check_against_cpu(ModelEngines(model, gpu))
    check_against_cpu(ModelEngines(model, gpu))


def test_an_encoders_batches_have_few_shapes_and_the_padding_changes_no_vector(gpu, tmp_path):
    batches = [(texts, length) for length in range(1, 513) for texts in range(1, 512 // length + 1)]
    shapes = {gpu.batch_shape(*batch, 512, "exact") for batch in batches}
    assert len(shapes) < 100
    engines = ModelEngines(prepare(str(tiny_bert(tmp_path / "bert")), tmp_path / "cache"), gpu)
    tasks = [EmbeddingTask(tuple(range(5, 5 + length))) for length in (1, 17, 18, 19, 119)]
    assert gpu.batch_shape(3, 19, 120, "exact") == (4, 32)
    cpu = cpu_engines(engines)
    assert largest_drift(cpu, tasks, run_tasks(cpu, tasks), run_tasks(engines, tasks)) < 1e-6


def test_a_large_models_weights_count_as_float32_and_its_table_lifts_the_limit_on_allocations(gpu, tiny):
    small = tiny.engines.model
    table = small.vocabulary_size * small.width
    assert gpu.weight_bytes(small) == 4 * (small.parameter_count + table)
    assert "GPU_ENABLE_LARGE_ALLOCATIONS" not in gpu.language_properties(small)
    large = replace(small, vocabulary_size=150_000, width=4096)
    assert gpu.language_properties(large)["GPU_ENABLE_LARGE_ALLOCATIONS"] is True


def test_a_missing_opencl_loader_is_named(monkeypatch):
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(f"missing-{name}"))
    assert "ocl-icd-libopencl1" in why_no_gpu()
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(None))
    assert "ocl-icd-libopencl1" not in why_no_gpu()
