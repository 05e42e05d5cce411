"""These tests run OpenVINO's real GPU plugin and its kernels, on a CPU: see `make test-gpu-plugin`.

Compiling an engine's kernels takes about a minute of one core, so the models have one layer and are loaded once.
"""

import gc

import pytest

from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.loader import ModelEngines
from ovbatch_worker.models.cache import prepare


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    """Makes a model with `write`, and gives its engines."""
    Device("GPU").check_present()

    def load(write, precision="exact", cache_gb=None, **changes):
        folder = tmp_path_factory.mktemp("model")
        model = prepare(str(write(folder / "source", **changes)), folder / "cache", precision=precision)
        return ModelEngines(model, Device("GPU", cache_gb=cache_gb))

    return load


@pytest.fixture(autouse=True)
def _unload():
    """The plugin compiles in the background while an engine lives, and the runtime crashes if Python exits then."""
    yield
    gc.collect()


def pytest_sessionfinish():
    gc.collect()
