"""The memory that is really free, and who gets it: new models, KV caches and snapshots."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from puna.config import Settings
from puna.messages.generate import KvDemand
from puna.messages.sizes import Gpu, readable
from puna.messages.worker import CacheSetup, KvGrant, LoadModel, MeasureGpus
from puna.pool.estimate import (
    affordable_cells,
    grant_cells,
    round_up_cells,
    snapshot_bytes,
    snapshot_headroom,
)
from puna.pool.loaded_models import LoadedModel, LoadedModels
from puna.pool.planner import Replanner, workspace_for
from puna.pool.worker_client import WorkerClient
from puna.util import machine

log = logging.getLogger(__name__)

# A move takes seconds and its weights stay in RAM, so it leaves some room to grow, but not double.
_MOVE_HEADROOM = 1 / 4
_MIN_MOVE_HEADROOM_CELLS = 2048
_MAX_FAILED_GRANTS = 4  # The last retry leaves no weights on a GPU.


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
        workers = self._workers()
        if if_alone:
            return _free_ram([]) + sum(map(_private_ram, workers))
        promised = self.promised_ram + sum(worker.granted_ram for worker in workers)
        return _free_ram(workers) - promised

    def usable(self, gpus: Sequence[Gpu], *, if_alone: bool = False) -> list[Gpu]:
        """Return these GPUs, with only what a model may take as their free memory."""
        usable = []
        for gpu in gpus:
            ours = sum(worker.footprint.size_on(gpu.name) for worker in self._workers())
            # Metal, and Vulkan without its budget extension, do not see other processes.
            free = min(gpu.free, gpu.total - ours) + (ours if if_alone else 0)
            usable.append(replace(gpu, free=max(0, free - self._gpu_overhead)))
        return usable

    async def limit_context(self, loaded: LoadedModel) -> None:
        """Work out how long a context a newly loaded model can have."""
        gpus = self.usable(await loaded.worker.gpus())
        in_place = max(loaded.worker.footprint.cells, _affordable(loaded, self.spare_ram(), gpus))
        replanner = self._replanner(loaded, gpus)
        loaded.max_context_in_place = in_place
        loaded.max_affordable_context = max(in_place, replanner.max_cells() if replanner else 0)

    async def grant(self, worker: WorkerClient, demand: KvDemand) -> KvGrant:
        """Running requests come before idle models, which come before idle sequences.

        Weights move to RAM only for a reply that would not fit even alone, as that slows all.
        """
        loaded = self._models.get(worker.load.weights)
        if not loaded or loaded.worker is not worker or demand.failures > _MAX_FAILED_GRANTS:
            return KvGrant(demand.capacity)
        worker.granted_ram = 0
        cells = demand.capacity if demand.failures else await self._grant_in_place(loaded, demand)
        grant = await self._grant_with_move(loaded, demand) if cells < demand.longest else None
        if not grant:
            grant, footprint = KvGrant(cells), worker.footprint
            worker.granted_ram = max(0, footprint.growth_to(cells, footprint.ram_growth))
        if grant.cells < demand.essential:
            log.warning(
                "there is memory for %d of the %d KV cells in demand, so requests take turns",
                grant.cells,
                demand.essential,
            )
        self.share_out_snapshots()
        return grant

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

    async def _grant_in_place(self, loaded: LoadedModel, demand: KvDemand) -> int:
        while True:
            gpus = self.usable(await loaded.worker.gpus())
            cells = grant_cells(demand, _affordable(loaded, self.spare_ram(), gpus))
            if cells >= demand.essential or not await self._evict_for(loaded, demand, gpus):
                return cells

    async def _evict_for(self, loaded: LoadedModel, demand: KvDemand, gpus: list[Gpu]) -> bool:
        """Unload an idle model, if that is a step toward a cache that holds the running replies."""
        idle, spare_ram = self._idle(loaded), self.spare_ram()
        ram, gpus = self._without(idle, gpus)
        if _affordable(loaded, ram, gpus) < demand.essential:
            return False
        if _affordable(loaded, spare_ram, gpus) >= demand.essential:  # Only a GPU is short.
            idle = _on_any(gpus, idle)
        return await self._drop_one(idle, loaded)

    async def _grant_with_move(self, loaded: LoadedModel, demand: KvDemand) -> KvGrant | None:
        worker = loaded.worker
        least = round_up_cells(demand.longest)
        shared = min(demand.essential, 2 * demand.longest)  # Beyond this, replies take turns.
        roomy = round_up_cells(shared + max(_MIN_MOVE_HEADROOM_CELLS, int(shared * _MOVE_HEADROOM)))
        while worker.footprint.can_move:
            gpus, idle = (
                self.usable(await worker.call(MeasureGpus(loaded.gpus))),
                self._idle(loaded),
            )
            at_best = self._replanner(loaded, gpus, without=idle)
            if not (at_best and at_best.plan(least, demand.capacity, demand.failures)):
                break
            # An idle model gives way before any weights do.
            if await self._drop_one(_on_any(gpus, idle), loaded):
                continue
            replanner = self._replanner(loaded, gpus)
            for cells in (roomy, least):
                if replanner and (plan := replanner.plan(cells, demand.capacity, demand.failures)):
                    worker.granted_ram = max(0, plan.ram - worker.footprint.movable_ram)
                    message = "%s: a context of %d tokens needs room, so GPUs keep %s of weights"
                    log.info(message, worker.name, demand.longest, readable(plan.gpu_weights))
                    return KvGrant(cells, plan.layout)
            if not await self._drop_one(idle, loaded):
                break
        return None

    def _replanner(
        self, loaded: LoadedModel, gpus: list[Gpu], without: Sequence[LoadedModel] = ()
    ) -> Replanner | None:
        footprint = loaded.worker.footprint
        if not (footprint.can_move and loaded.needs and loaded.placement):
            return None
        ram, gpus = self._without(without, gpus)
        freed = {share.name: share.movable for share in footprint.gpus}
        gpus = [replace(gpu, free=gpu.free + freed.get(gpu.name, 0)) for gpu in gpus]
        ram += footprint.movable_ram
        return Replanner(loaded.needs, footprint.layout, gpus, ram, loaded.placement)

    def _without(self, models: Sequence[LoadedModel], gpus: list[Gpu]) -> tuple[int, list[Gpu]]:
        """The RAM and the GPUs as they would be with these models unloaded."""
        workers = [each.worker for each in models]
        ram = self.spare_ram() + sum(_held_ram(each) + _private_ram(each) for each in workers)
        return ram, [
            replace(gpu, free=gpu.free + sum(each.footprint.size_on(gpu.name) for each in workers))
            for gpu in gpus
        ]

    async def _drop_one(self, idle: list[LoadedModel], loaded: LoadedModel) -> bool:
        has_dropped = self._models.drop_idle(idle, f"the KV cache of {loaded.worker.name}")
        await self._models.settle()
        return has_dropped

    def _idle(self, besides: LoadedModel) -> list[LoadedModel]:
        return [each for each in self._models.alive if not each.users and each is not besides]

    def _workers(self) -> list[WorkerClient]:
        return [each.worker for each in self._models.alive]


def _free_ram(workers: Sequence[WorkerClient]) -> int:
    return (machine.memory_budget() or machine.free_memory()) - sum(map(_held_ram, workers))


def _held_ram(worker: WorkerClient) -> int:
    """What a worker holds that the system reports as free. A budget knows of no worker at all."""
    footprint = worker.footprint
    if not machine.memory_budget():
        return footprint.mapped_bytes
    on_cards = sum(share.size for share in footprint.gpus if not share.shares_ram)
    return max(0, footprint.total_bytes - on_cards - footprint.layout.paged_bytes)


def _private_ram(worker: WorkerClient) -> int:
    """What the system would report as free in addition, if this worker ended."""
    return 0 if machine.memory_budget() else machine.private_memory(worker.child.pid)


def _affordable(loaded: LoadedModel, spare_ram: int, gpus: list[Gpu]) -> int:
    footprint, per_cell = loaded.worker.footprint, 0
    if loaded.needs:
        layout = footprint.layout
        is_whole = layout.is_all_on_gpus(footprint.layers)
        per_cell = workspace_for(loaded.needs, len(layout.split), is_whole=is_whole).device_per_cell
    return affordable_cells(footprint, spare_ram, {gpu.name: gpu.free for gpu in gpus}, per_cell)


def _on_any(gpus: list[Gpu], models: list[LoadedModel]) -> list[LoadedModel]:
    return [each for each in models if any(each.worker.footprint.size_on(g.name) for g in gpus)]
