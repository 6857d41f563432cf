import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from bench.ray_cluster import ADDRESS, ray_cluster
from tests.support.harness import running


@pytest.fixture(scope="session")
def cluster():
    with ray_cluster("a", "b") as cluster:
        yield cluster


@pytest.fixture(scope="session")
def front(cluster):
    """Starts a `puna serve --ray` with these settings, and with a store that no node can see."""

    @contextmanager
    def start(**settings):
        folder = Path(tempfile.mkdtemp(dir=cluster.unshared))
        with running(folder, "--ray", ADDRESS, **cluster.environment, **settings) as server:
            yield server
            assert "Traceback" not in server.log, server.log

    return start


def pytest_itemcollected(item):
    """The usual limit would have to cover the cluster's start too."""
    item.add_marker(pytest.mark.timeout(900))
