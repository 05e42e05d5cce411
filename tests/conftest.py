import gc
import os
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings

from ovbatch_core.errors import ModelError
from ovbatch_core.settings import read_settings
from ovbatch_worker.models.cache import remove_prepared
from tests.support import servers
from tests.support.command_line import CommandLine
from tests.support.real_models import MINILM, MS_MARCO, SMOLLM
from tests.worker.engine_fixture import EngineFixture

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Whatever cluster the developer works with, the tests never touch it. The model cache is shared, to save time.
for name in [name for name in os.environ if name.startswith("OVBATCH_") and name != "OVBATCH_MODEL_CACHE"]:
    del os.environ[name]
os.environ.update(servers.S3_CLIENT_ENVIRONMENT)

# Tests that share a server or a loaded model go to one process of `make test`, so that it starts only once.
_GROUPS = {"server": "api", "guarded": "api", "smollm": "smollm", "s3": "s3"}
# These start the command, a server or a browser, or download a model.
_SLOW_FIXTURES = {"cli", "postgres", "redis", "s3", "server", "guarded", "browser", "smollm", "minilm", "ms_marco"}


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test-quick`; a slow fixture sets it")
    config.addinivalue_line("markers", "quick: in `make test-quick`, although it runs the command")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make many lasting objects, which the garbage collector would walk over and over."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        fixtures = _fixtures_of(item)
        if group := next((_GROUPS[name] for name in fixtures if name in _GROUPS), None):
            item.add_marker(pytest.mark.xdist_group(group))
        if _SLOW_FIXTURES.intersection(fixtures) and not item.get_closest_marker("quick"):
            item.add_marker(pytest.mark.slow)


def _fixtures_of(item):
    """Parameters count too, since a test may ask for the fixture that one names, such as "postgres"."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return [*item.fixturenames, *(value for value in parameters if isinstance(value, str))]


@pytest.fixture
def cli(tmp_path):
    """The command, with a home of its own and no server."""
    with CommandLine(tmp_path) as command_line:
        yield command_line


@pytest.fixture
def cluster_cli(cli, postgres_url, redis_url):
    """The same command, on Postgres and Redis."""
    cli.environment.update(OVBATCH_DATABASE_URL=postgres_url, OVBATCH_BROKER_URL=redis_url)
    return cli


@pytest.fixture(scope="session")
def postgres():
    yield from _running(servers.Postgres)


@pytest.fixture(scope="session")
def redis():
    yield from _running(servers.Redis)


@pytest.fixture(scope="session")
def s3():
    yield from _running(servers.S3)


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_database()


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    """An empty database of the user's."""
    return f"sqlite:///{tmp_path}/app.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def redis_url(redis):
    redis.flush()
    return redis.url


def _running(kind):
    servers.require(kind.program, kind.package)
    with kind() as server:
        yield server


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a seeded random Llama that loads at once, for the tests that are not about answers."""
    from tests.support.tiny_models import tiny_llama

    folder = tiny_llama(tmp_path_factory.mktemp("models") / "tiny")
    yield str(folder)
    with suppress(ModelError):
        remove_prepared(str(folder), read_settings().model_cache)


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    return EngineFixture(SMOLLM, tmp_path_factory.mktemp("smollm"))


@pytest.fixture(scope="session")
def minilm(tmp_path_factory):
    return EngineFixture(MINILM, tmp_path_factory.mktemp("minilm"))


@pytest.fixture(scope="session")
def ms_marco(tmp_path_factory):
    return EngineFixture(MS_MARCO, tmp_path_factory.mktemp("ms_marco"))


@pytest.fixture(scope="session")
def tiny(tiny_model, tmp_path_factory):
    """A random Llama with 128 positions, whose tokens are single bytes but for two."""
    return EngineFixture(tiny_model, tmp_path_factory.mktemp("tiny"))
