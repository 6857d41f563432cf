"""Replicas come and go. Each takes a whole node here, and has one slot."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from bench.ray_cluster import ADDRESS, NODE_CPUS
from tests.cluster.live.probes import PATIENCE, all_workers, nodes_of
from tests.support.harness import FOR_EVER, HELLO_TEXT, environment, eventually


@pytest.fixture(scope="module")
def server(front):
    settings = {"PUNA_REPLICA_CPUS": str(NODE_CPUS), "PUNA_SCALE_DOWN_DELAY": "1s"}
    with front(OLLAMA_NUM_PARALLEL="1", PUNA_MAX_REPLICAS="2", **settings) as server:
        yield server


def test_a_queue_brings_a_second_replica_and_a_lull_takes_it_away(server, cluster):
    model = server.create_endless()
    server.generate(model, "")
    assert len(nodes_of(server)) == 1
    with ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(server.silent_client(model=model, options=FOR_EVER, stream=False))
        assert eventually(lambda: nodes_of(server) == ["a", "b"], PATIENCE), server.log
    assert eventually(lambda: len(all_workers(cluster)) == 1, PATIENCE), server.log
    assert server.generate(model, options={"num_predict": 1}, keep_alive=0)["response"] == "tick"
    assert eventually(lambda: not all_workers(cluster))
    assert not server.names("/api/ps")


def test_a_blob_that_does_not_match_its_digest_is_refused_by_name(server):
    model = server.create(["Damaged"])
    blobs = (server.folder / "models/blobs").iterdir()
    (blob,) = [each for each in blobs if b"Damaged" in each.read_bytes()]
    blob.write_bytes(blob.read_bytes().replace(b"Damaged", b"Dxmaged"))
    error = server.error(500, "/api/generate", model=model, prompt="Hi")
    assert f"not {blob.name.replace('-', ':')}" in error
    assert "on the node " in error


def test_the_idlest_model_makes_room_when_the_cluster_is_full(server):
    _, second, third = models = [server.create([word]) for word in ("one", "two", "three")]
    assert [server.generate(model)["response"] for model in models] == ["one", "two", "three"]
    assert set(server.names("/api/ps")) == {second, third}


def test_a_request_waits_while_the_only_replica_is_replaced(server, cluster):
    model = server.create()
    server.generate(model, "")
    for worker in all_workers(cluster):
        worker.kill()
    assert server.generate(model)["response"] == HELLO_TEXT


@pytest.mark.parametrize(
    ("address", "token", "cause"),
    [("127.0.0.1:1", {}, "no Ray head answers"), (ADDRESS, {"RAY_AUTH_TOKEN": "x"}, "cannot join")],
)
def test_a_cluster_that_cannot_be_joined_is_named(cluster, tmp_path, address, token, cause):
    command = [sys.executable, "-m", "puna", "serve", "--ray", address]
    settings = environment(tmp_path, **cluster.environment | token)
    ended = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, "Traceback" in ended.stderr) == (1, False), ended.stderr
    assert cause in ended.stderr


def test_the_replicas_of_a_killed_front_leave(server, cluster):
    server.generate(server.create(), "")
    server.process.kill()
    assert eventually(lambda: not all_workers(cluster), PATIENCE)
