import pytest

from tests.cluster.cluster import Cluster


@pytest.fixture
def cluster(cluster_cli, tiny_model, tiny):
    cluster = Cluster(cluster_cli, tiny_model, tiny)
    with cluster.backend:
        yield cluster


@pytest.fixture
def lone_machine(cli, tiny_model, tiny):
    """The same, on SQLite and with no broker."""
    cluster = Cluster(cli, tiny_model, tiny)
    with cluster.backend:
        yield cluster
