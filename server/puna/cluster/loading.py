"""The pool's second way to get a model's worker. Vocabularies are still loaded beside the front."""

import asyncio
import logging
import math
from dataclasses import replace
from functools import partial

from puna.cluster.deployment import Deployment
from puna.cluster.nodes import Cluster, list_nodes
from puna.cluster.placing import Resources, gpus_for, reservation
from puna.cluster.replica_set import ReplicaSet
from puna.config import Settings
from puna.errors import BusyError
from puna.fit.cells import RESERVE_BYTES
from puna.fit.layers import Wish, plan_layers
from puna.fit.needs import with_weights
from puna.pool import Booking, Lease, Resident
from puna.pool.loading import Loader
from puna.pool.processes import Processes
from puna.pool.residents import Model
from puna.pool.roster import Roster
from puna.sizes import Gpu, Needs
from puna.worker.handle import Worker
from puna.worker.messages import DryLoad, Load

log = logging.getLogger(__name__)

_RECOUNT_SECONDS = 0.5  # in which Ray learns of what a replica has freed
_BOUNDLESS_GPU = Gpu("any", free=2**50, total=2**50)


class ClusterLoader(Loader[Model]):
    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        models: Roster[Model],
        vocabularies: Roster[Model],
        processes: Processes,
    ) -> None:
        super().__init__(settings, models, vocabularies, processes)
        self._cluster = cluster
        self._settings = settings

    async def load_model(self, booking: Booking[Model]) -> Lease[Model]:
        need = await self._need_of(booking)
        await self._make_room(need, booking.name)
        log.info("deploying %s, with %s for each replica", booking.name, need)
        deployment = Deployment(self._cluster, self._settings, booking, need)
        link = ReplicaSet(booking.name, deployment, self._settings)
        load = Load(booking.name, booking.weights, booking.engine)
        worker = Worker(link, load, self._memory.grant)
        resident = self._new_resident(worker, booking)
        link.on_change = partial(_describe, resident, link)
        link.members.on_crash = partial(self._after_crash, booking, resident)
        self._models.add(resident)
        lease = self._models.hold(resident)
        await worker.wait_until_loaded()
        return lease

    def _after_crash(self, booking: Booking[Model], resident: Resident[Model], cause: str) -> None:
        """Serve would replace its replicas without end, so a model that must rest is unloaded."""
        worker, booking = resident.worker, replace(booking, model=resident.model)
        if worker.has_served:
            self.crashes.forget(booking.weights)
        worker.has_served = False
        self.crashes.note(booking, cause)
        if not worker.is_ready:
            try:
                self.crashes.require_rested(booking)
            except BusyError as error:
                self._models.drop(resident, str(error))

    async def _need_of(self, booking: Booking[Model]) -> Resources:
        needs = await self._measure(booking)
        nodes = await asyncio.to_thread(list_nodes)
        gpus = gpus_for(nodes, self._settings, is_wanted=booking.wish.layers != 0)
        # Ray does not know a GPU's size. The node measures it, and finds RAM for what is left over.
        plan = plan_layers(needs, [_BOUNDLESS_GPU] if gpus else [], Wish(booking.wish.layers))
        projector = booking.weights.projector
        memory = plan.ram + (projector.likely_memory if projector else 0) + RESERVE_BYTES
        need = reservation(nodes, self._settings, gpus, memory)
        able = sum(node.total.covers(need) for node in nodes)
        if able < self._settings.min_replicas and not (self._settings.replica_cpus or gpus):
            log.warning("%s fits on %d nodes, fewer than PUNA_MIN_REPLICAS", booking.name, able)
        return need

    async def _measure(self, booking: Booking[Model]) -> Needs:
        """Here, as a dry load reads no weights. A file that cannot load is then never copied."""
        assert booking.engine
        assert booking.header
        child = (await self._processes.take()).child
        try:
            asking = child.call(DryLoad(booking.weights, booking.engine))
            dry = await self._processes.watch(child, asking)
        finally:
            child.stop("it has measured a model")
        return with_weights(dry, {tensor.name: tensor.size for tensor in booking.header.tensors})

    async def _make_room(self, need: Resources, name: str) -> None:
        """With no model left to unload, Serve waits for a node, which Ray may be able to add."""
        await self._models.settle()
        while len(self._models.residents) >= (self._settings.max_loaded_models or math.inf):
            await self._models.vacate(self._models.residents, name)
        while self._models.residents and not await _has_room(need):
            await asyncio.sleep(_RECOUNT_SECONDS)
            if self._models.residents and not await _has_room(need):
                await self._models.vacate(self._models.residents, name)


async def _has_room(need: Resources) -> bool:
    return any(node.free.covers(need) for node in await asyncio.to_thread(list_nodes))


def _describe(resident: Resident[Model], link: ReplicaSet) -> None:
    """A request may go to any replica, so the least of them is what it can count on."""
    if not (replicas := [member.description for member in link.members.ready]):
        return
    resident.roomiest_context = min(replica.roomiest_context for replica in replicas)
    resident.warnings = list(dict.fromkeys(text for each in replicas for text in each.warnings))
    first, load = replicas[0], resident.worker.load
    assert load.engine
    resident.wish, resident.layers = first.wish, first.layers
    resident.worker.load = replace(load, engine=replace(load.engine, split=first.split))
