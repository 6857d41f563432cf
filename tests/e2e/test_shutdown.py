"""The ways in which a server ends."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

from puna.snapshots.disk_store import DiskStore
from tests.support.harness import FOR_EVER, HELLO_TEXT, eventually, has_ended


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) == 0


def test_no_child_outlives_a_killed_server_be_it_stopped_or_computing(new_server):
    server = new_server()
    endless = server.create_endless()
    server.generate(server.create())
    assert eventually(server.spares)
    with server.silent_client(model=endless, stream=False, options=FOR_EVER):
        assert eventually(server.busy_slots)
        children = server.children("puna")
        assert len(children) >= 3
        for child in set(children) - {server.worker_of(endless)}:
            child.suspend()
        server.process.kill()
        assert eventually(lambda: all(map(has_ended, children)))


def test_ctrl_c_lets_a_running_reply_end_and_waits_no_longer(new_server):
    server = new_server(PUNA_DRAIN_TIMEOUT="1h", PUNA_HANG_TIMEOUT="0")
    model = server.create()
    server.generate(model)
    children = server.children("puna")
    worker = server.worker_of(model)
    worker.suspend()
    with server.asked("/api/generate", model=model, prompt="Hi", stream=False) as client:
        server.get("/health")  # so the request before it has been read too
        server.process.send_signal(signal.SIGINT)
        assert eventually(lambda: not is_listening(server))
        worker.resume()
        assert json.load(client.getresponse())["response"] == HELLO_TEXT
    assert "running requests have 3600 s" in server.log
    assert server.process.wait() == 0
    assert all(map(has_ended, children))
    assert "Traceback" not in server.log


def test_after_the_drain_every_request_gets_an_error_and_the_cache_is_saved(new_server):
    server = new_server(PUNA_DRAIN_TIMEOUT="200ms", OLLAMA_NUM_PARALLEL="1")
    body = {"model": server.create_endless(), "prompt": "x" * 600, "options": FOR_EVER}
    with (
        socket.create_connection(("127.0.0.1", server.port)) as unfinished,
        server.http.stream("POST", "/api/generate", json=body) as stream,
        ThreadPoolExecutor(1) as client,
    ):
        unfinished.sendall(
            b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
        )
        lines = stream.iter_lines()
        next(lines)
        queued = client.submit(server.error, 503, "/api/generate", **body)
        assert eventually(lambda: server.get("/health")["models"][0]["queued"])
        children = server.children("puna")
        for process in (*children, server.process):  # as systemd stops a service
            process.terminate()
        assert json.loads(list(lines)[-1]) == {"error": "the server is shutting down"}
        assert queued.result() == "the server is shutting down"
        assert unfinished.recv(12) == b"HTTP/1.1 503"
    assert server.process.wait() == 0
    assert all(map(has_ended, children))
    assert max(each.block.end for each in DiskStore(server.folder / "home", print).scan()) > 600
    assert "Traceback" not in server.log
