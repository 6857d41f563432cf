"""The pool's second way to get a model's worker. Vocabularies are still loaded beside the front."""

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
from puna.errors import BusyError
from puna.messages.sizes import Gpu, MemoryNeeds
from puna.messages.worker import DryLoad, Load
from puna.pool.estimate import RESERVE_BYTES, PlacementOptions, plan_layers, with_weights
from puna.pool.loaded_models import Lease, LoadedModel, LoadedModels, LoadRequest
from puna.pool.loader import Loader
from puna.pool.processes import Processes
from puna.pool.worker_client import WorkerClient

log = logging.getLogger(__name__)

_RECOUNT_SECONDS = 0.5  # in which Ray learns of what a replica has freed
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

    async def load_model(self, load_request: LoadRequest) -> Lease:
        need = await self._need_of(load_request)
        await self._make_room(need, load_request.name)
        log.info("deploying %s, with %s for each replica", load_request.name, need)
        deployment = Deployment(self._cluster, self._settings, load_request, need)
        link = ReplicaSet(load_request.name, deployment, self._settings)
        load = Load(load_request.name, load_request.weights, load_request.engine)
        worker = WorkerClient(link, load, self._memory.grant)
        loaded_model = self._new_resident(worker, load_request)
        link.on_change = partial(_describe, loaded_model, link)
        link.members.on_crash = partial(self._after_crash, load_request, loaded_model)
        self._models.add(loaded_model)
        lease = self._models.hold(loaded_model)
        await worker.wait_until_loaded()
        return lease

    def _after_crash(
        self, load_request: LoadRequest, loaded_model: LoadedModel, cause: str
    ) -> None:
        """Serve would replace its replicas without end, so a model that must rest is unloaded."""
        worker, load_request = loaded_model.worker, replace(load_request, model=loaded_model.model)
        if worker.has_finished_a_request:
            self.crashes.forget(load_request.weights)
        worker.has_finished_a_request = False
        self.crashes.note(load_request, cause)
        if not worker.is_ready:
            try:
                self.crashes.raise_if_backing_off(load_request)
            except BusyError as error:
                self._models.drop(loaded_model, str(error))

    async def _need_of(self, load_request: LoadRequest) -> Resources:
        needs = await self._measure(load_request)
        nodes = await asyncio.to_thread(list_nodes)
        gpus = gpus_for(nodes, self._settings, is_wanted=load_request.placement.layers != 0)
        # Ray does not know a GPU's size. The node measures it, and finds RAM for what is left over.
        plan = plan_layers(
            needs, [_BOUNDLESS_GPU] if gpus else [], PlacementOptions(load_request.placement.layers)
        )
        projector = load_request.weights.projector
        memory = plan.ram + (projector.likely_memory if projector else 0) + RESERVE_BYTES
        need = reservation(nodes, self._settings, gpus, memory)
        able = sum(node.total.covers(need) for node in nodes)
        if able < self._settings.min_replicas and not (self._settings.replica_cpus or gpus):
            log.warning(
                "%s fits on %d nodes, fewer than PUNA_MIN_REPLICAS", load_request.name, able
            )
        return need

    async def _measure(self, load_request: LoadRequest) -> MemoryNeeds:
        """Here, as a dry load reads no weights. A file that cannot load is then never copied."""
        assert load_request.engine
        assert load_request.header
        child = (await self._processes.take()).child
        try:
            asking = child.call(DryLoad(load_request.weights, load_request.engine))
            dry = await self._processes.watch(child, asking)
        finally:
            child.stop("it has measured a model")
        return with_weights(
            dry, {tensor.name: tensor.size for tensor in load_request.header.tensors}
        )

    async def _make_room(self, need: Resources, name: str) -> None:
        """With no model left to unload, Serve waits for a node, which Ray may be able to add."""
        await self._models.settle()
        while len(self._models.loaded_models) >= (self._settings.max_loaded_models or math.inf):
            await self._models.vacate(self._models.loaded_models, name)
        while self._models.loaded_models and not await _has_room(need):
            await asyncio.sleep(_RECOUNT_SECONDS)
            if self._models.loaded_models and not await _has_room(need):
                await self._models.vacate(self._models.loaded_models, name)


async def _has_room(need: Resources) -> bool:
    return any(node.free.covers(need) for node in await asyncio.to_thread(list_nodes))


def _describe(loaded_model: LoadedModel, link: ReplicaSet) -> None:
    """A request may go to any replica, so the least of them is what it can count on."""
    if not (replicas := [member.description for member in link.members.ready]):
        return
    loaded_model.max_affordable_context = min(
        replica.max_affordable_context for replica in replicas
    )
    loaded_model.warnings = list(dict.fromkeys(text for each in replicas for text in each.warnings))
    first, load = replicas[0], loaded_model.worker.load
    assert load.engine
    loaded_model.placement, loaded_model.layers = first.placement, first.layers
    loaded_model.worker.load = replace(load, engine=replace(load.engine, split=first.split))
