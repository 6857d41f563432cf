from contextlib import contextmanager

import pytest

from bench.ray_cluster import ADDRESS, ray_cluster
from tests.e2e.harness import running


@pytest.fixture(scope="session")
def cluster():
    with ray_cluster("a", "b") as cluster:
        yield cluster


@pytest.fixture(scope="session")
def front(cluster, tmp_path_factory):
    """Starts a `puna serve --ray` with these settings, and with a store that no node has."""

    @contextmanager
    def start(**settings):
        folder = tmp_path_factory.mktemp("front")
        with running(folder, "--ray", ADDRESS, **cluster.environment, **settings) as server:
            yield server
            assert "Traceback" not in server.log, server.log

    return start
