"""An empty model cache, and a tiny checkpoint to prepare into it."""

from pathlib import Path

import pytest

import ovbatch_worker  # noqa: F401  (it turns telemetry off, which must happen before OpenVINO is imported)


@pytest.fixture
def cache(tmp_path: Path) -> Path:
    return tmp_path / "cache"


@pytest.fixture
def checkpoint(tmp_path: Path) -> Path:
    from tests.support.tiny_models import tiny_llama

    return tiny_llama(tmp_path / "llama")
