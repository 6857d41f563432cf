"""What a replica reserves of its node, and whether any node has that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from puna.config import Settings
from puna.errors import BusyError
from puna.messages.sizes import readable
from puna.pool.placement import NoRoomError

_MODELS_PER_NODE = 3  # They share the node's cores, as on one machine.


@dataclass(frozen=True, slots=True)
class Resources:
    """Resources as Ray counts them."""

    cpus: float
    gpus: float
    memory: int

    def covers(self, need: "Resources") -> bool:
        return self.cpus >= need.cpus and self.gpus >= need.gpus and self.memory >= need.memory

    def __str__(self) -> str:
        return f"{self.cpus:g} CPUs, {self.gpus:g} GPUs and {readable(self.memory)} of memory"


@dataclass(frozen=True, slots=True)
class ClusterNode:
    id: str
    name: str
    total: Resources
    free: Resources


def gpus_for(nodes: Sequence[ClusterNode], settings: Settings, *, is_wanted: bool) -> float:
    if not is_wanted or settings.llm_library.lower().startswith("cpu"):
        return 0
    if settings.replica_gpus is not None:
        return settings.replica_gpus
    return 1 if any(node.total.gpus for node in nodes if node.total.cpus) else 0


def reservation(
    nodes: Sequence[ClusterNode], settings: Settings, gpus: float, memory: int
) -> Resources:
    """What a replica reserves. This raises if no node could hold it, even when empty."""
    workers = [node for node in nodes if node.total.cpus]
    if not workers:
        raise BusyError("no node of the Ray cluster has CPUs to give; start one, and try again")
    share = min(node.total.cpus for node in workers) / _MODELS_PER_NODE
    cpus = settings.replica_cpus or math.floor(share) or math.floor(share * 100) / 100
    need = Resources(cpus, gpus, memory)
    if not any(node.total.covers(need) for node in workers):
        roomiest = max(workers, key=lambda node: (node.total.gpus >= gpus, node.total.memory))
        raise NoRoomError(
            f"a replica needs {need}, which no node has: {roomiest.name} has {roomiest.total}. "
            "Add a larger node, use a smaller model, or lower PUNA_REPLICA_CPUS or "
            "PUNA_REPLICA_GPUS"
        )
    return need
