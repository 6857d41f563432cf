"""The memory that is really free, and who gets it: new models, KV caches and snapshots."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from puna.config import Settings
from puna.messages.generate import KvDemand
from puna.messages.sizes import Gpu, readable
from puna.messages.worker import CacheSetup, LoadModel
from puna.pool.estimate import affordable_cells, grant_cells, snapshot_bytes, snapshot_headroom
from puna.pool.loaded_models import LoadedModels
from puna.pool.worker_client import WorkerClient
from puna.util import machine

log = logging.getLogger(__name__)


def cache_setup(settings: Settings) -> CacheSetup:
    """The limits on each model's snapshots on this machine."""
    ram = settings.cache_ram
    ram_bytes = snapshot_bytes(machine.free_memory()) if ram is None else int(ram)
    return CacheSetup(settings.home, ram_bytes, int(settings.cache_disk), settings.cache_expiry)


class Memory:
    def __init__(self, models: LoadedModels, gpu_overhead: int) -> None:
        self._models = models
        self._gpu_overhead = gpu_overhead
        self._are_snapshots_limited = False
        self.promised_ram = 0  # It is set aside for the model that is being loaded.

    def spare_ram(self, *, if_alone: bool = False) -> int:
        """With `if_alone`, return what would be free with every model unloaded."""
        free = machine.free_memory()
        if if_alone:
            return free + sum(machine.private_memory(each.child.pid) for each in self._workers())
        held = sum(
            worker.footprint.mapped_bytes
            + _pending_cells(worker) * worker.footprint.ram_growth_per_cell
            for worker in self._workers()
        )
        return free - held - self.promised_ram

    def usable(self, gpus: Sequence[Gpu], *, if_alone: bool = False) -> list[Gpu]:
        """Return these GPUs, with only what a model may take as their free memory."""
        usable = []
        for gpu in gpus:
            ours = sum(worker.footprint.size_on(gpu.name) for worker in self._workers())
            # Metal, and Vulkan without its budget extension, do not see other processes.
            free = min(gpu.free, gpu.total - ours) + (ours if if_alone else 0)
            usable.append(replace(gpu, free=max(0, free - self._gpu_overhead)))
        return usable

    async def affordable_cells(self, worker: WorkerClient) -> int:
        vram = {gpu.name: gpu.free for gpu in self.usable(await worker.gpus())}
        return affordable_cells(worker.footprint, self.spare_ram(), vram)

    async def grant(self, worker: WorkerClient, demand: KvDemand) -> int:
        """Running requests come before idle models, which come before idle sequences."""
        while (
            cells := grant_cells(demand, await self.affordable_cells(worker))
        ) < demand.essential:
            if not await self._evict_for(worker, demand.essential):
                log.warning(
                    "there is memory for %d of the %d KV cells in demand, so requests take turns",
                    cells,
                    demand.essential,
                )
                break
        worker.granted_cells = cells
        self.share_out_snapshots()
        return cells

    def share_out_snapshots(self) -> None:
        """Snapshots only save time, so they keep no model out, and get only what is left."""
        loaded = [worker for worker in self._workers() if worker.is_loaded]
        headroom = snapshot_headroom(self.spare_ram(), len(loaded))
        setups = [worker.load.engine for worker in loaded if isinstance(worker.load, LoadModel)]
        is_limited = any(headroom < setup.cache.ram_bytes for setup in setups)
        if is_limited and not self._are_snapshots_limited:
            log.info(
                "memory is short, so each model's snapshots get %s more of RAM at most, "
                "whatever PUNA_CACHE_RAM allows",
                readable(headroom),
            )
        if is_limited or self._are_snapshots_limited:
            for worker in loaded:
                worker.limit_snapshots(headroom)
        self._are_snapshots_limited = is_limited

    async def _evict_for(self, worker: WorkerClient, cells: int) -> bool:
        """Unload an idle model, if that is a step toward a cache of this size."""
        footprint, gpus = worker.footprint, await worker.gpus()
        idle = [each for each in self._models.alive if not each.users]
        ram = spare_ram = self.spare_ram()
        vram = {gpu.name: gpu.free for gpu in self.usable(gpus)}
        for other in (each.worker for each in idle):
            ram += other.footprint.mapped_bytes + machine.private_memory(other.child.pid)
            vram = {name: free + other.footprint.size_on(name) for name, free in vram.items()}
        if affordable_cells(footprint, ram, vram) < cells:
            return False
        if (
            affordable_cells(footprint, spare_ram, vram) >= cells
        ):  # RAM is enough, so a GPU is short.
            idle = [each for each in idle if any(map(each.worker.footprint.size_on, vram))]
        has_dropped = self._models.drop_idle(idle, f"the KV cache of {worker.name}")
        await self._models.settle()
        return has_dropped

    def _workers(self) -> list[WorkerClient]:
        return [each.worker for each in self._models.alive]


def _pending_cells(worker: WorkerClient) -> int:
    return max(0, worker.granted_cells - worker.footprint.cells)
