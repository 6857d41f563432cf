"""Many clients, and much work. What must be quick is shown to be answered while that goes on."""

import json
import selectors
import string
import time
from contextlib import ExitStack

import pytest

from tests.support.harness import FOR_EVER, eventually, frozen, running, user

SLOTS, QUEUE = 4, 116
FILES_PER_CHILD = 4
ALPHABET = string.ascii_uppercase


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"OLLAMA_NUM_PARALLEL": str(SLOTS), "OLLAMA_MAX_QUEUE": str(QUEUE)}
    with running(tmp_path_factory.mktemp("load"), PUNA_HANG_TIMEOUT="0", **settings) as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture(scope="module")
def model(server):
    """It goes on with the alphabet from its prompt's last letter, round and round."""
    gguf = {"then": "repeat", "context_length": 2**20}
    name = server.create(ALPHABET, gguf=gguf, parameters={"num_thread": 1})
    server.generate(name, options={"num_predict": 1})
    return name


def count_answered(connections):
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection.sock, selectors.EVENT_READ)
        return len(selector.select(0))


def occupancy(server):
    (entry,) = server.get("/health")["models"]
    return entry["slots_processing"], entry["queued"]


def assert_status_answers(server, model):
    assert server.get("/health")["status"] == "ok"
    assert server.get("/api/version")["version"]
    assert server.names() == [model]


def test_200_streams_each_get_their_own_whole_reply_or_a_503(server, model):
    wanted = [(ALPHABET * 3)[number % 26 :][: 5 + number // 26] for number in range(200)]
    with ExitStack() as stack:
        with frozen(*server.children()):  # so that none is done before the last has come
            clients = []
            for text in wanted:
                body = {"prompt": text[0], "raw": True, "options": {"num_predict": len(text) - 1}}
                client = server.asked("/api/generate", model=model, **body)
                clients.append(stack.enter_context(client))
            assert eventually(lambda: count_answered(clients) == 200 - SLOTS - QUEUE)
            assert server.get("/health")["status"] == "ok"
        served = 0
        for text, client in zip(wanted, clients, strict=True):
            response = client.getresponse()
            lines = list(map(json.loads, response.read().splitlines()))
            if response.status == 200:
                served += 1
                assert "".join(line["response"] for line in lines) == text[1:]
                assert (lines[-1]["done"], lines[-1]["eval_count"]) == (True, len(text) - 1)
            else:
                assert (response.status, response.getheader("Retry-After")) == (503, "1")
                assert "OLLAMA_MAX_QUEUE" in lines[0]["error"]
    assert served == SLOTS + QUEUE


def test_clients_that_leave_running_or_queued_free_their_places(server, model):
    with ExitStack() as clients:
        for number in range(SLOTS + QUEUE):
            body = {"model": model, "stream": bool(number % 2), "options": FOR_EVER}
            clients.enter_context(server.silent_client(**body))
        assert eventually(lambda: occupancy(server) == (SLOTS, QUEUE), 60)
        assert eventually(lambda: len(server.busy_slots()) == SLOTS)
        assert server.get("/health")["slots_idle"] == 0
        assert "OLLAMA_MAX_QUEUE" in server.error(503, "/api/generate", model=model, prompt="Hi")
        assert server.call("/tokenize", model=model, content="ab")["tokens"]
        assert_status_answers(server, model)
        assert occupancy(server) == (SLOTS, QUEUE)
    assert eventually(lambda: occupancy(server) == (0, 0) and not server.busy_slots())
    assert server.generate(model, options={"num_predict": 2})["response"] == "AB"


def test_a_client_that_stops_reading_loses_its_slot_when_its_reply_is_done(server, model):
    wordy = {"logprobs": True, "top_logprobs": 20, "options": {"num_predict": 6000}}
    with server.silent_client(model=model, **wordy) as client:  # far more than the sockets hold
        assert client.recv(12) == b"HTTP/1.1 200"
        assert server.generate(model, options={"num_predict": 1})["response"] == "A"
        assert eventually(lambda: occupancy(server) == (0, 0), 200)


def test_the_status_answers_while_a_prompt_of_1_mb_is_prepared(server, model):
    body = {"messages": [user("word " * 210_000)], "options": {"num_ctx": 64, "num_predict": 1}}
    with ExitStack() as stack:
        with frozen(*server.children()):  # which takes in no more than its socket holds
            client = stack.enter_context(server.asked("/api/chat", model=model, **body))
            for _ in range(20):
                assert_status_answers(server, model)
            assert not count_answered([client])
        assert json.loads(client.getresponse().read().splitlines()[-1])["done"]


def test_2000_requests_leave_memory_and_open_files_flat(server, model):
    def ask(count):
        for number in range(count):
            chat = {"model": model, "messages": [user(f"{number}")], "options": {"num_predict": 2}}
            path, body, status = [
                ("/api/chat", chat, 200),
                ("/api/chat", chat | {"stream": False}, 200),
                ("/v1/chat/completions", chat | {"stream": True, "max_tokens": 2}, 200),
                ("/api/chat", chat | {"model": f"absent{number}"}, 404),
                ("/api/generate", {"model": model, "prompt": "Hi", "context": [-7]}, 400),
                ("/api/chat", chat | {"options": FOR_EVER}, None),  # who leaves at once
            ][number % 6]
            with server.asked(path, **body) as client:
                if status:
                    response = client.getresponse()
                    assert response.status == status, response.read()
                    response.read()

    def own_files(process):
        """The front has a few for each child, and a spare or a sandbox may start at any time."""
        return process.num_fds() - FILES_PER_CHILD * len(process.children())

    ask(200)
    processes = [server.process, *server.children(), *server.children("sandbox.main")]
    before = {each: (each.memory_info().rss, own_files(each)) for each in processes}
    ask(1800)
    assert eventually(lambda: all(own_files(each) <= before[each][1] + 4 for each in processes))
    assert max(each.memory_info().rss - before[each][0] for each in processes) < 4 * 2**20


def test_an_idle_server_uses_no_cpu(server, model):
    def used():
        times = [each.cpu_times() for each in (server.process, *server.process.children())]
        return sum(each.user + each.system for each in times)

    def is_quiet_for_a_second():
        before = used()
        time.sleep(1)
        return used() - before < 0.025

    assert eventually(is_quiet_for_a_second, 60)  # once the spare worker has started
