"""A real `puna serve` on a loopback port, and a thin driver for it."""

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx
import psutil

from tests.support.scripted_gguf import write_model

HELLO = ("Hello", ",", " world", "!")
HELLO_TEXT = "Hello, world!"
TICK_TOCK = ("tick", " tock ")
BRACKETS = "{{ range .Messages }}[{{ .Role }}]{{ .Content }}{{ end }}[assistant]"
FOR_EVER = {"num_predict": -1}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def frozen(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def environment(folder, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OLLAMA_", "PUNA_"))}
    own = {"OLLAMA_MODELS": str(folder / "models"), "PUNA_HOME": str(folder / "home")}
    return {**inherited, **own, "OLLAMA_HOST": "127.0.0.1:0", **settings}


@contextmanager
def running(folder, *arguments, **settings):
    log = folder / "log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "puna", "serve", *arguments]
        process = psutil.Popen(command, env=environment(folder, **settings), stderr=output)
    try:
        ready = re.compile(r"ready on http://127.0.0.1:(\d+)")
        eventually(lambda: ready.search(log.read_text()) or process.poll() is not None, 240)
        announced = ready.search(log.read_text())
        assert announced, log.read_text()
        url = f"http://127.0.0.1:{announced[1]}"
        with httpx.Client(base_url=url, timeout=240, trust_env=False) as http:
            yield Server(folder, process, http)
    finally:
        if process.poll() is None:
            process.terminate()
        process.wait()


class Server:
    def __init__(self, folder, process, http):
        self.folder, self.process, self.http = folder, process, http
        self.port = http.base_url.port

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def call(self, path, /, **body):
        response = self.http.post(path, json={"stream": False, **body})
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, path, /, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        assert response.headers["content-type"] == "application/x-ndjson"
        return [json.loads(line) for line in response.text.splitlines()]

    def error(self, status, path, /, **body):
        response = self.http.post(path, json={"stream": False, **body})
        assert response.status_code == status, response.text
        return response.json()["error"]

    def generate(self, model, prompt="Hi", **fields):
        return self.call("/api/generate", model=model, prompt=prompt, **fields)

    def chat(self, model, *messages, **fields):
        return self.call("/api/chat", model=model, messages=messages or [user("Hi")], **fields)

    def rendered(self, model, *messages, **fields):
        reply = self.chat(model, *messages, _debug_render_only=True, **fields)
        return reply["_debug_info"]["rendered_template"]

    def upload(self, data):
        digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
        self.http.post(f"/api/blobs/{digest}", content=data).raise_for_status()
        return digest

    def create_from(self, path, name=None, **fields):
        name = name or f"m{uuid.uuid4().hex[:10]}:latest"
        self.call(
            "/api/create", model=name, files={path.name: self.upload(path.read_bytes())}, **fields
        )
        return name

    def create(self, reply=HELLO, *, gguf=None, **fields):
        """A model that always gives `reply`. `gguf` has more arguments for `write_model`."""
        return self.create_from(
            write_model(self.folder / "new.gguf", reply, **gguf or {}), **fields
        )

    def create_endless(self, context_length=2**20):
        return self.create(TICK_TOCK, gguf={"then": "repeat", "context_length": context_length})

    def delete(self, name):
        return self.http.request("DELETE", "/api/delete", json={"model": name})

    def names(self, path="/api/tags"):
        return [entry["name"] for entry in self.get(path)["models"]]

    def busy_slots(self):
        for _ in range(20):  # on a loaded machine, a worker may be too late with its answer
            slots = self.get("/slots")
            if all(slot["state"] != "unresponsive" for slot in slots):
                break
        return [slot for slot in slots if slot["is_processing"]]

    def children(self, kind=None):
        """The workers that have loaded a model, or the children with `kind` in their command."""
        if kind is None:
            return [each for each in self.children("worker.main") if self._has_loaded(each)]
        return [
            child
            for child in self.process.children()
            if not has_ended(child) and any(kind in part for part in child.cmdline())
        ]

    def worker_of(self, model):
        """The latest that was loaded under this name."""
        pids = re.findall(rf"loaded {re.escape(model)} in .* as process (\d+):", self.log)
        return psutil.Process(int(pids[-1]))

    def spares(self):
        """Workers without a model's weights."""
        return [each for each in self.children("worker.main") if not self._has_loaded(each)]

    def _has_loaded(self, child):
        return f" as process {child.pid}:" in self.log

    def asked(self, path, /, **body):
        """A connection of its own, on which the answer has yet to be read."""
        connection = HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", path, json.dumps(body))
        return closing(connection)

    @contextmanager
    def silent_client(self, **body):
        """Sends a generate request and reads nothing."""
        data = json.dumps({"prompt": "Hi", **body}).encode()
        head = (
            f"POST /api/generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            connection.connect(("127.0.0.1", self.port))
            connection.sendall(head.encode() + data)
            yield connection

    def puna(self, *arguments):
        return subprocess.run(
            [sys.executable, "-m", "puna", *map(str, arguments)],
            env=environment(self.folder, OLLAMA_HOST=f"127.0.0.1:{self.port}"),
            capture_output=True,
            text=True,
        )
