"""Compressed weights are smaller, and still the same model."""

import numpy as np
import pytest
import torch

from ovbatch_core.errors import ModelError
from ovbatch_worker.engines import int8_units
from ovbatch_worker.models.cache import list_prepared, prepare
from tests.peers.test_architectures import EXPORTED
from tests.peers.tiny_models import embed, logprobs, save_tiny
from tests.support.real_models import MINILM


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fewer_bits_take_less_room_and_drift_further(dtype, tmp_path, capfd):
    source, cache = save_tiny(tmp_path / "model", "llama", dtype=dtype), tmp_path / "cache"
    exact, int8, int4 = (prepare(source, cache, precision=p) for p in ("exact", "int8", "int4"))
    assert capfd.readouterr().out == ""
    assert [entry.model for entry in list_prepared(cache)] == [exact, int8, int4]
    assert exact.fingerprint == int8.fingerprint == int4.fingerprint
    assert exact.weight_bytes / 3 > int8.weight_bytes > int4.weight_bytes
    int8_drift, int4_drift = (np.abs(logprobs(model) - logprobs(exact)).mean() for model in (int8, int4))
    # Steps of 1/255 and 1/15 of a row's range; an unrelated model would be off by more than 1.
    assert 0 < int8_drift < 0.05 < int4_drift < 0.5

    with pytest.raises(ModelError, match="published with quantised weights"):
        prepare(str(int8.folder), cache, precision="int4")


@pytest.mark.parametrize("case", EXPORTED)
def test_an_exported_graph_in_int8_stays_close(case, tmp_path, monkeypatch):
    monkeypatch.setattr(int8_units, "has_int8_units", lambda: True)  # so that activations are rounded on any processor
    model_type, options = EXPORTED[case]
    source = save_tiny(tmp_path / "model", model_type, **options)
    exact, int8 = (prepare(source, tmp_path / "cache", precision=p) for p in ("exact", "int8"))
    assert 0 < np.abs(logprobs(int8) - logprobs(exact)).mean() < 0.05


def test_an_embedding_model_in_int8_stays_close(tmp_path):
    texts = ["The harbour was quiet before dawn.", "Привет, как твои дела сегодня?"]
    exact, int8 = (embed(prepare(MINILM, tmp_path, precision=p), texts) for p in ("exact", "int8"))
    assert 0.99 < (exact * int8).sum(axis=1).min() < 1
