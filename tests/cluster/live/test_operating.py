"""A front with a key, and one replica for each model. The last test ends it."""

import json

import httpx
import pytest

from tests.cluster.live.probes import PATIENCE, all_workers, metric, nodes_of
from tests.support.harness import FOR_EVER, HELLO_TEXT, TICK_TOCK, eventually

KEY = "open-sesame"


@pytest.fixture(scope="module")
def server(front):
    with front(PUNA_API_KEY=KEY, PUNA_MAX_REPLICAS="1", PUNA_HANG_TIMEOUT="8s") as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def endless(server):
    return server.create_endless()


def streaming(server, model):
    asked = {"model": model, "prompt": "Hi", "options": FOR_EVER | {"draft_num_predict": 0}}
    return server.http.stream("POST", "/api/generate", json=asked)


def last_line(server, model, interrupt):
    with streaming(server, model) as response:
        lines = map(json.loads, response.iter_lines())
        assert next(lines)["response"] in TICK_TOCK
        interrupt()
        return list(lines)[-1]


def test_what_needs_the_fronts_files_is_refused_before_any_load(server, endless):
    for path in ("/api/perplexity", "/api/check/long"):
        assert "cluster" in server.error(400, path, model=endless, text="A text. " * 200)
    assert not server.names("/api/ps")


def test_the_tokens_of_a_cancelled_request_are_counted_on_the_front(server, endless):
    with streaming(server, endless) as response:
        lines = response.iter_lines()
        for _ in range(20):
            next(lines)
    assert eventually(lambda: metric(server, "puna_tokens_generated_total") >= 20)


def test_the_key_guards_the_only_way_in_and_no_worker_has_a_secret(server, endless, cluster):
    with httpx.Client(base_url=server.http.base_url, trust_env=False) as stranger:
        assert stranger.get("/slots").status_code == 401
        assert "models" not in stranger.get("/health").json()
        with pytest.raises(httpx.ConnectError):
            stranger.get("http://127.0.0.1:8000/-/routes")  # where Serve's proxy would be
    server.generate(endless, "")
    (worker,) = all_workers(cluster)
    assert not {"PUNA_API_KEY", "RAY_AUTH_TOKEN"} & worker.environ().keys()


def test_a_worker_that_hangs_or_crashes_is_replaced_and_the_third_time_rests(
    server, endless, cluster
):
    hung = last_line(server, endless, lambda: all_workers(cluster)[0].suspend())
    assert "PUNA_HANG_TIMEOUT" in hung["error"]
    for _ in range(2):
        assert eventually(lambda: nodes_of(server), PATIENCE), server.log
        assert "died" in last_line(server, endless, lambda: all_workers(cluster)[0].kill())["error"]
    assert "crashed 3 times" in server.error(503, "/api/generate", model=endless, prompt="Hi")
    assert metric(server, "puna_worker_restarts_total") == 3
    assert not server.names("/api/ps")


def test_keep_alive_ends_the_replicas(server, cluster):
    assert server.generate(server.create(), keep_alive="1s")["response"] == HELLO_TEXT
    assert eventually(lambda: not server.names("/api/ps") and not all_workers(cluster), PATIENCE)


def test_sigterm_ends_a_stream_with_an_error_line_and_leaves_no_replica(server, endless, cluster):
    server.generate(endless, "", keep_alive=0)  # which also forgets its crashes
    assert "shutting down" in last_line(server, endless, server.process.terminate)["error"]
    assert server.process.wait(PATIENCE) == 0
    assert not all_workers(cluster)
