"""A real Ray cluster on this machine: a head, and nodes that each have a store of their own."""

import os
import secrets
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ADDRESS = "127.0.0.1:6379"  # the namespace has every port free
NODE_CPUS = 2
_STARTING_SECONDS = 180
_TRIES = 4  # Ray gives a node's agent 15 s to start, which a busy machine can miss


class RayCluster:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unshared = folder / "unshared"  # which only the head's machine sees
        self.unshared.mkdir()
        self.environment = {  # which a front needs too
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_TMPDIR": str(folder),
            "RAY_enable_worker_prestart": "0",
        }
        self.nodes: dict[str, psutil.Popen] = {}

    def start_head(self) -> None:
        self._start(
            "head", (), "--head", "--include-dashboard=false", "--no-monitor", "--num-cpus=0"
        )

    def start_node(self, name: str) -> None:
        hide = 'mount -t tmpfs none "$0" && exec "$@"'
        wrapper = ("unshare", "--mount", "sh", "-c", hide, str(self.unshared))
        self._start(name, wrapper, f"--address={ADDRESS}", f"--num-cpus={NODE_CPUS}")

    def processes_of(self, name: str) -> list[psutil.Process]:
        return [self.nodes[name], *self.nodes[name].children(recursive=True)]

    def kill(self, name: str) -> None:
        """As a power cut would."""
        for process in self.processes_of(name) if self.nodes[name].poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.nodes.pop(name).wait()

    def _start(self, name: str, wrapper: tuple[str, ...], *arguments: str) -> None:
        for _ in range(_TRIES):
            if self._has_started(name, wrapper, arguments):
                return
            self.kill(name)
        log = (self.folder / name / "log").read_text()
        raise RuntimeError(f"the node {name} did not start:\n{log}")

    def _has_started(self, name: str, wrapper: tuple[str, ...], arguments: tuple[str, ...]) -> bool:
        own = self.folder / name
        own.mkdir(exist_ok=True)
        command = [*wrapper, sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
        command += [*arguments, "--include-log-monitor=false"]
        command += [f"--node-name={name}", "--num-gpus=0", f"--object-store-memory={2**27}"]
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("OLLAMA", "PUNA"))}
        environment |= {"OLLAMA_MODELS": str(own / "models"), "PUNA_HOME": str(own / "home")}
        environment |= {"PYTHONUNBUFFERED": "1", **self.environment}
        with (log := own / "log").open("w") as output:
            # Linux shares cores out by session, and a node that is starved of them does not start.
            process = self.nodes[name] = psutil.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        deadline = time.monotonic() + _STARTING_SECONDS
        while "Ray runtime started" not in log.read_text():
            if process.poll() is not None or time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        return True


@contextmanager
def ray_cluster(*names: str) -> Iterator[RayCluster]:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Ray probes outside addresses, so run this under scripts/loopback-only")
    cluster = RayCluster(Path(tempfile.mkdtemp(prefix="ray")))  # short, for the sockets in it
    try:
        cluster.start_head()
        for name in names:
            cluster.start_node(name)
        yield cluster
    finally:
        for name in list(cluster.nodes):
            cluster.kill(name)
        shutil.rmtree(cluster.folder, ignore_errors=True)
