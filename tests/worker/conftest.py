import pytest

from tests.models import MINILM, SMOLLM
from tests.worker.bench import Bench


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    return Bench(SMOLLM, tmp_path_factory.mktemp("smollm"))


@pytest.fixture(scope="session")
def minilm(tmp_path_factory):
    return Bench(MINILM, tmp_path_factory.mktemp("minilm"))


@pytest.fixture(scope="session")
def tiny(tiny_model, tmp_path_factory):
    """A random Llama with 128 positions, whose tokens are single bytes but for two."""
    return Bench(tiny_model, tmp_path_factory.mktemp("tiny"))
