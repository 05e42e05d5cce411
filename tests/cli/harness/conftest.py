import pytest

# These turn telemetry off, which must happen before the libraries that send it are imported.
import ovbatch.harness  # noqa: F401
import ovbatch_worker  # noqa: F401


@pytest.fixture(autouse=True)
def home(cli, monkeypatch):
    """A backend in this process shares the home of the `cli` fixture."""
    monkeypatch.setenv("OVBATCH_HOME", cli.environment["OVBATCH_HOME"])


@pytest.fixture(scope="session")
def tiny_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.support.tiny_models import tiny_llama

    return tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny(tiny_folder, tiny_cache, cli, monkeypatch):
    """A random model of 128 positions, which stays out of the user's model cache."""
    cli.environment["OVBATCH_MODEL_CACHE"] = str(tiny_cache)
    monkeypatch.setenv("OVBATCH_MODEL_CACHE", str(tiny_cache))
    return str(tiny_folder)
