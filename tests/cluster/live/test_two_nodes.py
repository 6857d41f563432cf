"""One model with a replica on each node. The tests that break things come last."""

import hashlib
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.cluster.live.probes import PATIENCE, metric, nodes_of, workers_on
from tests.support.harness import FOR_EVER, TICK_TOCK, assistant, eventually, system, user


@pytest.fixture(scope="module")
def server(front):
    with front(PUNA_MIN_REPLICAS="2", PUNA_MAX_REPLICAS="2") as server:
        yield server


@pytest.fixture(scope="module")
def model(server):
    name = server.create_endless()
    server.generate(name, "", keep_alive=-1)
    assert eventually(lambda: nodes_of(server) == ["a", "b"], PATIENCE), server.log
    return name


def busy_nodes(server):
    return Counter(slot["node"] for slot in server.get("/slots") if slot.get("is_processing"))


def copies_on(cluster, node, digest):
    return list((cluster.folder / node / "home/copies").rglob(f"sha256-{digest}"))


def weights_of(server):
    return hashlib.sha256((server.folder / "new.gguf").read_bytes()).hexdigest()


def test_each_node_has_a_verified_copy_of_the_weights(server, model, cluster):
    for node in "ab":
        (copy,) = copies_on(cluster, node, weights_of(server))
        assert hashlib.sha256(copy.read_bytes()).hexdigest() == weights_of(server)
    assert not server.children()


def test_both_nodes_serve_and_a_client_that_leaves_frees_its_slot(server, model):
    with ExitStack() as clients:
        for number in range(4):
            asked = {"prompt": str(number), "raw": True, "options": FOR_EVER, "stream": False}
            clients.enter_context(server.silent_client(model=model, **asked))
        assert eventually(lambda: busy_nodes(server) == {"a": 2, "b": 2})
        health = server.get("/health")
        assert (health["slots_processing"], health["slots_idle"]) == (4, 12)
        assert metric(server, "puna_requests_running") == 4
    assert eventually(lambda: Counter(s["state"] for s in server.get("/slots")) == {"idle": 16})


def test_the_status_routes_add_the_replicas_up(server, model):
    (state,) = server.get("/health")["models"]
    assert state["kv_capacity"] == sum(each["kv_capacity"] for each in state["replicas"])
    assert metric(server, "puna_replicas") == 2
    assert server.get("/api/ps")["models"][0]["size"] == metric(server, "puna_model_memory_bytes")
    per_node = Counter()
    for slot in server.get("/slots"):
        per_node[slot["node"]] += slot["kv_tokens"]
    assert max(per_node.values()) < metric(server, "puna_kv_used_tokens") <= per_node.total()


def test_nine_in_ten_follow_ups_of_eight_interleaved_conversations_hit_the_cache(server, model):
    def hits_of(number):
        messages, before, hits = [system("Be brief.")], 0, []
        for turn in range(6):
            messages.append(user(f"{number}: I have a question, and it is my number {turn}."))
            reply = server.chat(model, *messages, options={"num_predict": 20 + 7 * number})
            messages.append(assistant(reply["message"]["content"]))
            hits.append(reply["prompt_eval_cached_count"] >= before)
            before = reply["prompt_eval_count"]
        return hits[1:]

    server.call("/api/cache/clear")
    with ThreadPoolExecutor(8) as clients:
        hits = [hit for conversation in clients.map(hits_of, range(8)) for hit in conversation]
    print(f"{sum(hits)} of {len(hits)} follow-up turns hit the cache")
    assert sum(hits) >= 0.9 * len(hits)
    assert {slot["node"] for slot in server.get("/slots") if slot["kv_tokens"]} == {"a", "b"}


def test_a_warmed_prompt_is_saved_listed_and_cleared_on_every_node(server, model, cluster):
    def saved_on(node):
        return list((cluster.folder / node / "home/cache").rglob("*.pin"))

    server.call("/api/cache/warm", model=model, text="A long document. " * 40, pin=True)
    assert all(map(saved_on, "ab"))
    assert sum(prompt["pinned"] for prompt in server.get("/api/cache")["prompts"]) == 1
    server.call("/api/cache/clear")
    assert not any(map(saved_on, "ab"))


def test_a_dead_worker_costs_no_request_and_is_replaced_without_a_new_copy(server, model, cluster):
    (copy,) = copies_on(cluster, "a", weights_of(server))
    fetched = copy.stat()
    (worker,) = workers_on(cluster, "a")
    worker.kill()
    for prompt in "wxyz":
        assert server.generate(model, prompt, options={"num_predict": 1})["response"] == "tick"
    assert nodes_of(server) == ["b"]
    assert metric(server, "puna_worker_restarts_total") == 1
    assert eventually(lambda: nodes_of(server) == ["a", "b"], PATIENCE), server.log
    assert (copy.stat().st_ino, copy.stat().st_mtime_ns) == (fetched.st_ino, fetched.st_mtime_ns)


def test_requests_go_round_a_frozen_replica_until_it_answers_again(server, model, cluster):
    def reply(number):
        return server.generate(model, str(number), options={"num_predict": 1})["response"]

    replica = workers_on(cluster, "a")[0].parent()
    replica.suspend()
    try:
        states = {slot["node"]: slot["state"] for slot in server.get("/slots")}
        assert states == {"a": "unresponsive", "b": "idle"}
        with ThreadPoolExecutor(12) as clients:
            assert list(clients.map(reply, range(12))) == ["tick"] * 12
        assert nodes_of(server) == ["b"]
    finally:
        replica.resume()
    assert eventually(lambda: nodes_of(server) == ["a", "b"], PATIENCE), server.log


def test_a_node_killed_under_load_leaves_no_request_hanging(server, model, cluster):
    pairs, is_over, begun = 2000, threading.Event(), threading.Semaphore(0)
    options = {"num_predict": 2 * pairs, "draft_num_predict": 0}

    def whole(prompt):
        return server.generate(model, prompt, options=options)["response"]

    def last_line(prompt):
        asked = {"model": model, "prompt": prompt, "options": options | FOR_EVER}
        with server.http.stream("POST", "/api/generate", json=asked) as response:
            lines = map(json.loads, response.iter_lines())
            next(lines)
            begun.release()
            return next(line for line in lines if "error" in line or is_over.is_set())

    def generating():
        """Not by /slots, which may give up on replicas that leave the front no core."""
        (state,) = server.get("/health")["models"]
        return {each["node"]: each["slots_processing"] for each in state["replicas"]}

    server.call("/api/cache/clear")
    with ThreadPoolExecutor(4) as clients, ExitStack() as ending:
        ending.callback(is_over.set)
        streams = [clients.submit(last_line, prompt) for prompt in "12"]
        assert all(begun.acquire(timeout=PATIENCE) for _ in streams)
        assert generating() == {"a": 1, "b": 1}
        wholes = [clients.submit(whole, prompt) for prompt in "34"]
        assert eventually(lambda: generating() == {"a": 2, "b": 2})
        server.get("/slots")  # which follows them to the replicas
        cluster.kill("b")
        assert [each.result(PATIENCE) for each in wholes] == ["".join(TICK_TOCK) * pairs] * 2
    running, cut = sorted((each.result() for each in streams), key=lambda line: "error" in line)
    assert running["response"] in TICK_TOCK
    assert " on b " in cut["error"]
    assert "a request moves to another replica" in server.log
    cluster.start_node("b")
    assert eventually(lambda: nodes_of(server) == ["a", "b"], PATIENCE), server.log


def test_a_deleted_model_leaves_no_worker_and_no_copy(server, model, cluster):
    server.delete(model).raise_for_status()
    assert not server.names("/api/ps")
    for node in "ab":
        assert not workers_on(cluster, node)
        assert not copies_on(cluster, node, weights_of(server))
