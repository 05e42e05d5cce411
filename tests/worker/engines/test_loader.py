import pytest

from ovbatch_core.errors import ModelError
from ovbatch_worker.engines.device import Device
from ovbatch_worker.engines.loader import ModelEngines


class Unbuildable(ModelEngines):
    def build(self, kind, cache_tokens):
        return self.device.get_context()


def test_an_engine_that_cannot_be_built_for_any_reason_is_a_model_error(tiny):
    with pytest.raises(ModelError, match=r"cannot load the model on CPU: AttributeError: .*get_context"):
        Unbuildable(tiny.engines.model, Device()).get("prefix_cache")
