import os
import subprocess
import sys

import pytest

from puna.cluster.resources import ClusterNode, Resources, gpus_for, reservation
from puna.config import load_settings
from puna.errors import BusyError, PunaError
from puna.messages.sizes import GIB
from puna.pool.placement import NoRoomError


@pytest.fixture
def settings(monkeypatch):
    def with_(**values):
        for name in [name for name in os.environ if name.startswith(("OLLAMA_", "PUNA_"))]:
            monkeypatch.delenv(name)
        for name, value in values.items():
            monkeypatch.setenv(name, value)
        return load_settings()

    return with_


def node(name, cpus, gpus=0, memory=8 * GIB):
    return ClusterNode(name, name, Resources(cpus, gpus, memory), Resources(0, 0, 0))


@pytest.mark.parametrize(("cpus", "share"), [(1, 0.33), (2, 0.66), (3, 1), (16, 5)])
def test_three_models_share_the_smallest_node(settings, cpus, share):
    nodes = [node("head", 0), node("small", cpus), node("large", 64)]
    assert reservation(nodes, settings(), 0, GIB) == Resources(share, 0, GIB)


def test_a_replica_takes_a_gpu_if_there_are_any_and_nothing_says_otherwise(settings):
    nodes = [node("a", 8), node("b", 8, gpus=2)]
    assert gpus_for(nodes, settings(), is_wanted=True) == 1
    assert gpus_for(nodes[:1], settings(), is_wanted=True) == 0
    assert gpus_for(nodes, settings(), is_wanted=False) == 0
    assert gpus_for(nodes, settings(OLLAMA_LLM_LIBRARY="cpu"), is_wanted=True) == 0
    assert gpus_for(nodes, settings(PUNA_REPLICA_GPUS="0.5"), is_wanted=True) == 0.5


def test_a_replica_that_no_node_can_hold_is_refused_with_both_sizes(settings):
    with pytest.raises(NoRoomError, match=r"needs .* 9\.0 GiB .* a has .* 8\.0 GiB"):
        reservation([node("a", 4), node("head", 0, memory=99 * GIB)], settings(), 0, 9 * GIB)
    with pytest.raises(BusyError, match="no node"):
        reservation([node("head", 0)], settings(), 0, GIB)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"PUNA_RAY_ADDRESS": "ray://head:10001"}, "Ray Client"),
        ({"PUNA_RAY_ADDRESS": "local"}, "host and port"),
        ({"PUNA_MIN_REPLICAS": "3", "PUNA_MAX_REPLICAS": "2"}, "at least 3"),
        ({"PUNA_REPLICA_GPUS": "1.5"}, "whole number"),
    ],
)
def test_a_setting_that_cannot_work_is_named(settings, values, cause):
    with pytest.raises(PunaError, match=f"{list(values)[-1]}=.*{cause}"):
        settings(**values)


def test_the_server_imports_ray_only_for_a_cluster_and_says_when_it_is_missing():
    program = """
import sys
sys.modules["ray"] = None
import puna.api.server, puna.api.http_server
assert "puna.cluster" not in sys.modules
puna.service.nodes.open_pool(puna.config.load_settings())
"""
    environment = {**os.environ, "PUNA_RAY_ADDRESS": "127.0.0.1:1"}
    ended = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"needs the cluster extra" in ended.stderr
