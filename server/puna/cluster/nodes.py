"""The front's connection to a Ray cluster."""

import asyncio
import logging
import signal
import socket
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray import serve
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from puna.cluster.file_copies import remove_copies
from puna.cluster.front_actor import NAMESPACE, FrontActor
from puna.cluster.resources import ClusterNode, Resources
from puna.config import load_settings
from puna.errors import PunaError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_CONNECTING_SECONDS = 5
_TASK_SECONDS = 60


class Cluster:
    def __init__(self, address: str) -> None:
        """This blocks until the front has joined the cluster."""
        _join(address)
        self.name = f"puna-{uuid.uuid4().hex[:8]}"  # A cluster may have several fronts.
        self.own_node: str = ray.get_runtime_context().get_node_id()
        self.front_actor: Any = (
            ray.remote(FrontActor)
            .options(name=self.name, max_restarts=-1, max_task_retries=3, **_on_node(self.own_node))
            .remote()
        )
        start_serve()
        nodes = "; ".join(f"{node.name} with {node.total}" for node in list_nodes())
        log.info("models run on the Ray cluster at %s, which has %s", address, nodes)

    async def at_each_home(self, work: Callable[[Path], Result]) -> list[Result]:
        async def visit(node: ClusterNode) -> Result:
            task = ray.remote(_at_home).options(max_retries=0, **_on_node(node.id)).remote(work)
            try:
                result: Result = await asyncio.wait_for(task, _TASK_SECONDS)
            except (RayError, TimeoutError) as error:
                raise PunaError(f"the node {node.name} failed: {error_summary(error)}") from None
            return result

        return await asyncio.gather(*map(visit, await asyncio.to_thread(list_nodes)))

    async def remove_copies(self, files: list[Path]) -> None:
        if files:
            await self.at_each_home(partial(remove_copies, {file.name for file in files}))


def list_nodes() -> list[ClusterNode]:
    """List the nodes that are alive. This blocks."""
    free = available_resources_per_node()
    return [
        ClusterNode(
            node["NodeID"],
            node["NodeName"],
            _resources(node["Resources"]),
            _resources(free.get(node["NodeID"], {})),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def start_serve() -> None:
    """Start Serve unless it runs. Its proxies stay off, as they would answer HTTP with no key."""
    serve.start(proxy_location="Disabled")


def error_summary(error: BaseException | str) -> str:
    """Ray's messages run to pages. A traceback has its cause last, and the rest have it first."""
    lines = str(error).strip().splitlines() or ["it did not answer in time"]
    is_traceback = any(line.lstrip().startswith('File "') for line in lines)
    return lines[-1 if is_traceback else 0].strip()[:500]


def _join(address: str) -> None:
    if address != "auto":
        _check_reachable(address)
    for name in ("ray", "ray.serve"):  # Their own handlers would write in another format.
        logger = logging.getLogger(name)
        logger.handlers.clear()
        logger.propagate = True
        logger.setLevel(logging.WARNING)
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, configure_logging=False)
    except (RayError, OSError, RuntimeError, ValueError) as error:
        raise PunaError(
            f"cannot join the Ray cluster at {address}: {error_summary(error)}. This machine "
            "must be one of its nodes (see `ray start`), with the same token and version of Ray"
        ) from None
    finally:
        signal.signal(signal.SIGTERM, on_terminate)  # Ray's handler would exit in mid-reply.


def _check_reachable(address: str) -> None:
    """Ray would try a wrong address for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECTING_SECONDS).close()
    except OSError as error:
        raise PunaError(f"no Ray head answers at {address}: {error}") from None


def _on_node(node: str) -> dict[str, object]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _at_home(work: Callable[[Path], Result]) -> Result:
    return work(load_settings().home)


def _resources(counts: Mapping[str, float]) -> Resources:
    return Resources(counts.get("CPU", 0), counts.get("GPU", 0), int(counts.get("memory", 0)))
