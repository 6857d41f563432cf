"""Open WebUI on a loopback port, connected to Puna as docker/compose.yaml connects it."""

import os
import socket
import subprocess
from contextlib import contextmanager

import yaml

from tests.frontends.common import INSTALLS, KEY, ROOT
from tests.support.harness import eventually

OFFLINE = {
    "OFFLINE_MODE": "true",  # no update checks, and no downloads of models
    "ANONYMIZED_TELEMETRY": "false",
    "DO_NOT_TRACK": "true",
    "SCARF_NO_ANALYTICS": "true",
    "ENABLE_COMMUNITY_SHARING": "false",
    "RAG_EMBEDDING_ENGINE": "ollama",
}
# A scripted model writes faster than a browser can draw a token at a time.
PACE = {"CHAT_RESPONSE_STREAM_DELTA_CHUNK_SIZE": "200"}


def compose_settings(puna_url):
    compose = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())
    return {
        name: value.replace("http://puna:11434", puna_url).replace("${PUNA_API_KEY:-}", KEY)
        for name, value in compose["services"]["open-webui"]["environment"].items()
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(folder, puna_url):
    port = free_port()
    program = INSTALLS / "open-webui/bin/open-webui"
    own = {"PATH": os.environ["PATH"], "HOME": str(folder), "DATA_DIR": str(folder)}
    log = folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [program, "serve", "--host", "127.0.0.1", "--port", str(port)],
            cwd=folder,
            env=own | OFFLINE | PACE | compose_settings(puna_url),
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        eventually(lambda: is_listening(port) or process.poll() is not None, 400)
        assert is_listening(port), log.read_text()
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()
