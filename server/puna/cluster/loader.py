"""Loads a model as replicas on a cluster. Vocabularies are still loaded beside the front."""

import asyncio
import logging
import math
from dataclasses import replace
from functools import partial

from puna.cluster.deployment import Deployment
from puna.cluster.nodes import Cluster, list_nodes
from puna.cluster.replica_set import ReplicaSet
from puna.cluster.resources import Resources, gpus_for, reservation
from puna.config import Settings
from puna.errors import BusyError, PunaError
from puna.messages.sizes import Gpu, MemoryNeeds
from puna.messages.worker import DryLoad, LoadModel
from puna.pool.estimate import RESERVE_BYTES, with_weights
from puna.pool.loaded_models import Lease, LoadedModel, LoadedModels, LoadRequest
from puna.pool.loader import Loader
from puna.pool.planner import PlacementOptions, plan_layers
from puna.pool.processes import Processes
from puna.pool.worker_client import WorkerClient

log = logging.getLogger(__name__)

_RECOUNT_SECONDS = 0.5  # Ray takes this long to learn what a replica has freed.
_BOUNDLESS_GPU = Gpu("any", free=2**50, total=2**50)


class ClusterLoader(Loader):
    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        models: LoadedModels,
        vocabularies: LoadedModels,
        processes: Processes,
    ) -> None:
        super().__init__(settings, models, vocabularies, processes)
        self._cluster = cluster
        self._settings = settings

    async def load_model(self, request: LoadRequest) -> Lease:
        load = LoadModel(request.name, request.weights, request.engine)
        try:
            need = await self._need_of(request)
        except PunaError:
            if not request.has_draft:
                raise
            # The node then decides whether it can run the draft as well.
            need = await self._need_of(request.without_drafts())
        await self._make_room(need, request.name)
        log.info("deploying %s, with %s for each replica", request.name, need)
        deployment = Deployment(self._cluster, self._settings, request, need)
        link = ReplicaSet(request.name, deployment, self._settings)
        worker = WorkerClient(link, load, self._memory.grant)
        loaded = self._new_loaded_model(worker, request)
        link.on_change = partial(_copy_replica_info, loaded, link)
        link.members.on_crash = partial(self._after_crash, request, loaded)
        self._models.add(loaded)
        lease = self._models.hold(loaded)
        await worker.wait_until_loaded()
        return lease

    async def forecast(self, request: LoadRequest) -> None:
        """Only the node that Ray picks can measure its own memory."""

    def _after_crash(self, request: LoadRequest, loaded: LoadedModel, cause: str) -> None:
        """Serve would replace its replicas without end, so a model that backs off is unloaded."""
        worker, request = loaded.worker, replace(request, model=loaded.model)
        if worker.has_finished_a_request:
            self.crashes.forget(request.weights)
        worker.has_finished_a_request = False
        self.crashes.record(request, cause)
        if not worker.is_ready:
            try:
                self.crashes.raise_if_backing_off(request)
            except BusyError as error:
                self._models.drop(loaded, str(error))

    async def _need_of(self, request: LoadRequest) -> Resources:
        load = LoadModel(request.name, request.weights, request.engine)
        needs = with_weights(await self._dry_load(load), request.header)
        nodes = await asyncio.to_thread(list_nodes)
        gpus = gpus_for(nodes, self._settings, is_wanted=request.placement.layers != 0)
        # Ray does not know a GPU's size. The node measures it, and finds RAM for what is left over.
        plan = plan_layers(
            needs, [_BOUNDLESS_GPU] if gpus else [], PlacementOptions(request.placement.layers)
        )
        memory = plan.ram + RESERVE_BYTES
        need = reservation(nodes, self._settings, gpus, memory)
        able = sum(node.total.covers(need) for node in nodes)
        if able < self._settings.min_replicas and not (self._settings.replica_cpus or gpus):
            log.warning("%s fits on %d nodes, fewer than PUNA_MIN_REPLICAS", request.name, able)
        return need

    async def _dry_load(self, load: LoadModel) -> MemoryNeeds:
        """Measure on the front, so that a file that cannot load is never copied to a node."""
        child = (await self._processes.take()).child
        try:
            return await self._processes.watch(child, child.call(DryLoad(load)))
        finally:
            child.stop("it has measured a model")

    async def _make_room(self, need: Resources, name: str) -> None:
        """With no model left to unload, Serve waits for a node, which Ray may be able to add."""
        await self._models.settle()
        while len(self._models.alive) >= (self._settings.max_loaded_models or math.inf):
            await self._models.vacate(self._models.alive, name)
        while self._models.alive and not await _has_room(need):
            await asyncio.sleep(_RECOUNT_SECONDS)
            if self._models.alive and not await _has_room(need):
                await self._models.vacate(self._models.alive, name)


async def _has_room(need: Resources) -> bool:
    return any(node.free.covers(need) for node in await asyncio.to_thread(list_nodes))


def _copy_replica_info(loaded: LoadedModel, link: ReplicaSet) -> None:
    """A request may go to any replica, so it can count only on the smallest context."""
    if not (replicas := [member.info for member in link.members.ready]):
        return
    loaded.max_affordable_context = min(replica.max_affordable_context for replica in replicas)
    loaded.warnings = list(dict.fromkeys(text for each in replicas for text in each.warnings))
    loaded.placement = replicas[0].placement
