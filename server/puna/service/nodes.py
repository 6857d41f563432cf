"""The machines that models run on: this one, or those of a Ray cluster."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from puna.config import Settings
from puna.errors import PunaError
from puna.pool.pool import Pool

Result = TypeVar("Result")


class Nodes(Protocol):
    async def at_each_home(self, work: Callable[[Path], Result]) -> list[Result]:
        """Run `work`, which may block, on every machine with that machine's PUNA_HOME."""

    async def remove_copies(self, files: list[Path]) -> None:
        """Remove the nodes' copies of these files, which the front has deleted."""


@dataclass(frozen=True, slots=True)
class _ThisMachine:
    home: Path

    async def at_each_home(self, work: Callable[[Path], Result]) -> list[Result]:
        return [await asyncio.to_thread(work, self.home)]

    async def remove_copies(self, files: list[Path]) -> None:
        """A single machine has no copies."""


def open_pool(settings: Settings) -> tuple[Pool, Nodes]:
    """Call this from a running event loop."""
    if not settings.ray_address:
        return Pool(settings), _ThisMachine(settings.home)
    try:
        from puna.cluster.loader import ClusterLoader
        from puna.cluster.nodes import Cluster
    except ModuleNotFoundError as error:
        raise PunaError(
            f"--ray (PUNA_RAY_ADDRESS) needs the cluster extra ({error}). "
            "In Puna's folder, run: python3 scripts/install.py cluster"
        ) from None
    cluster = Cluster(settings.ray_address)
    return Pool(settings, partial(ClusterLoader, cluster)), cluster
