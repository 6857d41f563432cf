"""The contestants, each started on a fresh store and cache."""

import hashlib
import os
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil

from bench.clients import MODEL_NAME, NUM_CTX, Chat, Timing, embed, ollama_chat, openai_chat, send

PUNA = "puna"
HUB_MODEL = "hf.co/HuggingFaceTB/SmolLM2-360M-Instruct"
HUB_EMBEDDER = "hf.co/sentence-transformers/all-MiniLM-L6-v2:f16"
# Ollama cannot use the GGUF's Jinja template. This one gives the same prompts.
_CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)
_SERVE_PUNA = (sys.executable, "-m", "puna", "serve")
_SPARE_SECONDS = 2.5  # after a load, Puna waits a little and then starts a spare worker
_SETTLE_SECONDS, _IDLE_SHARE = 0.4, 0.04


@dataclass(frozen=True, slots=True)
class Contestant:
    name: str
    command: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)
    only: str | None = None  # the one workload that it runs

    @property
    def is_llama_server(self) -> bool:
        return self.name.startswith("llama-server")

    def for_embedding(self) -> "Contestant":
        flags = ("--embeddings",) if self.is_llama_server else ()
        return replace(self, command=self.command + flags)


PUNA_ITSELF = Contestant(PUNA, _SERVE_PUNA)


class Running:
    def __init__(self, contestant: Contestant, model: Path | None, home: Path) -> None:
        self.contestant = contestant
        self._model = model
        self._home = home
        self._is_new = True

    def ask(self, prompt: str, tokens: int) -> Timing:
        return self.chat(Chat((prompt,), tokens))

    def chat(self, chat: Chat) -> Timing:
        dialect = openai_chat if self.contestant.is_llama_server else ollama_chat
        return dialect(self.port, chat)

    def embed(self, texts: list[str]) -> float:
        path = "/v1/embeddings" if self.contestant.is_llama_server else "/api/embed"
        return embed(self.port, path, texts)

    def resident_bytes(self) -> tuple[int, int, int]:
        """Of the server's own process, of the largest one (which has the model), and of all."""
        sizes = [process.memory_info().rss for process in self._family()]
        return sizes[0], max(sizes), sum(sizes)

    def own_cpu_seconds(self) -> float:
        """Of the server's own process, without its children."""
        return sum(self._process.cpu_times()[:2])

    def settle(self, *, has_loaded: bool = False) -> None:
        """Wait for what it does after a reply, which must not fall in another server's turn."""
        time.sleep(_SPARE_SECONDS if self._is_new or has_loaded else 0)
        self._is_new = False
        before, now = -1.0, self._cpu_seconds()
        while now - before > _IDLE_SHARE * _SETTLE_SECONDS:
            time.sleep(_SETTLE_SECONDS)
            before, now = now, self._cpu_seconds()
        os.sync()

    def start(self) -> float:
        """Gives the seconds until it answered."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        contestant, command = self.contestant, list(self.contestant.command)
        if contestant.is_llama_server:
            command += ["-m", str(self._model), "--host", "127.0.0.1", "--port", str(self.port)]
        own = ("OLLAMA_", "PUNA_", "LLAMA_ARG_")
        environment = {key: text for key, text in os.environ.items() if not key.startswith(own)}
        environment |= {"HOME": str(self._home), "OLLAMA_HOST": f"127.0.0.1:{self.port}"}
        environment |= {"OLLAMA_NO_CLOUD": "1", **contestant.environment}
        self._is_new = True
        started, log = time.perf_counter(), self._home / "log"
        with log.open("w") as output:
            self._process = psutil.Popen(command, env=environment, stdout=output, stderr=output)
        while not _answers(self.port, "/health" if contestant.is_llama_server else "/"):
            if self._process.poll() is not None:
                raise RuntimeError(f"{contestant.name} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.01)
        return time.perf_counter() - started

    def stop(self) -> None:
        with suppress(psutil.NoSuchProcess):
            family = self._family()
            self._process.terminate()
            for survivor in psutil.wait_procs(family, timeout=10)[1]:
                survivor.kill()

    def _family(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def _cpu_seconds(self) -> float:
        seconds = 0.0
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:2])
        return seconds


def find_contestants() -> list[Contestant]:
    contestants = [PUNA_ITSELF]
    if ollama := find_program("BENCH_OLLAMA", "ollama"):
        tuning = {"OLLAMA_NUM_PARALLEL": "8", "OLLAMA_FLASH_ATTENTION": "1"}
        contestants.append(Contestant("ollama", (ollama, "serve")))
        contestants.append(Contestant("ollama, tuned", (ollama, "serve"), tuning, only="crowd"))
    if server := find_program("BENCH_LLAMA_SERVER", "llama-server"):
        flags = ("-np", "8", "-kvu", "-c", "16384", "--spec-type", "ngram-simple")
        contestants.append(Contestant("llama-server", (server, "-c", str(NUM_CTX))))
        contestants.append(Contestant("llama-server, tuned", (server, *flags)))
    return contestants


def find_program(setting: str, program: str) -> str | None:
    path = shutil.which(os.environ.get(setting) or program)
    if not path:
        print(f"{program} was not found, so it is left out; set {setting} to its path.")
    return path and str(Path(path).absolute())


def find_model() -> Path:
    return _find_or_pull("BENCH_MODEL", HUB_MODEL, "bench")


def find_embedder() -> Path:
    return _find_or_pull("BENCH_EMBEDDER", HUB_EMBEDDER, "bench-embed")


def _find_or_pull(setting: str, name: str, folder: str) -> Path:
    """The GGUF in `setting`, or else this model, which Puna pulls once into a store of its own."""
    if path := os.environ.get(setting):
        return Path(path).absolute()
    store = Path(os.environ.get("PUNA_HOME") or Path.home() / ".puna").absolute() / folder
    print(f"Getting {name} into {store}")
    command = (*_SERVE_PUNA, "--pull", name)
    with _started(Contestant(PUNA, command, {"OLLAMA_MODELS": str(store)})):
        return max((store / "blobs").iterdir(), key=lambda blob: blob.stat().st_size)


@contextmanager
def serving(contestant: Contestant, model: Path) -> Iterator[Running]:
    with _started(contestant, model) as server:
        if not contestant.is_llama_server:
            weights = model.read_bytes()
            digest = f"sha256:{hashlib.sha256(weights).hexdigest()}"
            send(server.port, f"/api/blobs/{digest}", weights)
            template = "" if contestant.name == PUNA else _CHATML
            body = {"model": MODEL_NAME, "files": {"model.gguf": digest}, "template": template}
            send(server.port, "/api/create", {**body, "stream": False})
            os.sync()  # or the copy would be written out during the first workload
        yield server


@contextmanager
def _started(contestant: Contestant, model: Path | None = None) -> Iterator[Running]:
    with tempfile.TemporaryDirectory() as home:
        server = Running(contestant, model, Path(home))
        try:
            server.start()
            yield server
        finally:
            server.stop()


def _answers(port: int, path: str) -> bool:
    try:
        build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=5).close()
    except OSError:
        return False
    return True
