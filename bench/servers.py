"""A contestant's server, started on a fresh store and cache."""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil

from bench.clients import MODEL_NAME, Chat, Timing, embed, ollama_chat, openai_chat, send
from bench.contestants import PUNA, Contestant
from bench.files import lending

# Ollama cannot use the GGUF's Jinja template. This one gives the same prompts.
_CHATML = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)
_SPARE_SECONDS = 2.5  # after a load, Puna waits a little and then starts a spare worker
# Puna saves prompts after a pause, so it is watched for longer than a peer.
_PUNA_QUIET_SECONDS, _PEER_QUIET_SECONDS, _IDLE_SHARE = 0.4, 0.1, 0.04


class Running:
    def __init__(
        self, contestant: Contestant, model: Path | None, draft: Path | None, home: Path
    ) -> None:
        self.contestant = contestant
        self._model = model
        self._draft = draft if contestant.has_draft else None
        self._home = home
        self._loaded_at: float | None = None

    def ask(self, prompt: str, tokens: int) -> Timing:
        return self.chat(Chat((prompt,), tokens))

    def chat(self, chat: Chat) -> Timing:
        if self.contestant.is_llama_server:
            timing = openai_chat(self.port, chat)
        else:
            timing = ollama_chat(self.port, chat, self.contestant.options)
        self._loaded_at = self._loaded_at or time.monotonic()
        return timing

    def embed(self, texts: list[str]) -> float:
        path = "/v1/embeddings" if self.contestant.is_llama_server else "/api/embed"
        seconds = embed(self.port, path, texts)
        self._loaded_at = self._loaded_at or time.monotonic()
        return seconds

    def resident_bytes(self) -> tuple[int, int, int]:
        """Of the server's own process, of the largest one (which has the model), and of all."""
        sizes = []
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                sizes.append(process.memory_info().rss)
        return sizes[0], max(sizes), sum(sizes)

    def own_cpu_seconds(self) -> float:
        """Of the server's own process, without its children."""
        return sum(self._process.cpu_times()[:2])

    def settle(self, *, has_loaded: bool = False) -> None:
        """Wait for what it does after a reply, which must not fall in another server's turn."""
        if has_loaded:
            self._loaded_at = time.monotonic()
        is_puna = self.contestant.program == PUNA
        if is_puna and self._loaded_at:
            time.sleep(max(0, self._loaded_at + _SPARE_SECONDS - time.monotonic()))
        quiet = _PUNA_QUIET_SECONDS if is_puna else _PEER_QUIET_SECONDS
        before, now = -1.0, self._cpu_seconds()
        while now - before > _IDLE_SHARE * quiet:
            time.sleep(quiet)
            before, now = now, self._cpu_seconds()
        os.sync()

    def start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        contestant, command = self.contestant, list(self.contestant.command)
        if contestant.is_llama_server:
            command += ["-m", str(self._model), "--host", "127.0.0.1", "--port", str(self.port)]
            command += ["-md", str(self._draft)] if self._draft else []
        own = ("OLLAMA_", "PUNA_", "LLAMA_ARG_")
        environment = {key: text for key, text in os.environ.items() if not key.startswith(own)}
        environment |= {"HOME": str(self._home), "OLLAMA_HOST": f"127.0.0.1:{self.port}"}
        environment |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MODELS": str(self._home / "models")}
        # The other servers' turns can last longer than a model stays loaded by default.
        environment |= {"OLLAMA_KEEP_ALIVE": "24h", **contestant.environment}
        self._loaded_at = None
        started, log = time.perf_counter(), self._home / "log"
        with log.open("w") as output:
            self._process = psutil.Popen(
                command, env=environment, cwd=self._home, stdout=output, stderr=output
            )
        while not _answers(self.port, "/health" if contestant.is_llama_server else "/"):
            if self._process.poll() is not None:
                ending = log.read_text(errors="replace")[-2000:]
                raise RuntimeError(f"{contestant.name} did not start:\n{ending}")
            time.sleep(0.01)
        # The others load the model at their first request.
        self.loading_seconds = time.perf_counter() - started if contestant.is_llama_server else 0

    def create_model(self) -> None:
        body: dict[str, object] = {"model": MODEL_NAME, "stream": False}
        body["template"] = "" if self.contestant.program == PUNA else _CHATML
        with ExitStack() as stack:
            for key, path in (("files", self._model), ("draft_files", self._draft)):
                if path:
                    digest = stack.enter_context(lending(path, self._home / "models"))
                    body[key] = {f"{path.stem}.gguf": digest}
            send(self.port, "/api/create", body)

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


@contextmanager
def serving(contestant: Contestant, model: Path, draft: Path | None = None) -> Iterator[Running]:
    with started(contestant, model, draft) as server:
        if not contestant.is_llama_server:
            server.create_model()
        yield server


@contextmanager
def started(
    contestant: Contestant, model: Path | None = None, draft: Path | None = None
) -> Iterator[Running]:
    with tempfile.TemporaryDirectory() as home:
        server = Running(contestant, model, draft, Path(home))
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
