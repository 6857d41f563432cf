"""Which models are loaded: the queue's limit, keep_alive, eviction, and memory for KV caches."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from puna import fit, machine
from puna.config import Settings
from puna.errors import BusyError, WorkerDiedError
from puna.types import Demand
from puna.worker.handle import Worker
from puna.worker.messages import EngineSetup, Footprint, Load, Weights

log = logging.getLogger(__name__)

Model = TypeVar("Model")
Result = TypeVar("Result")

_MOST_VOCABULARIES = 2
_VOCABULARY_KEEP_ALIVE_SECONDS = 300


@dataclass(eq=False, slots=True)
class Resident(Generic[Model]):
    """A worker in the pool, with what its latest request said."""

    worker: Worker
    model: Model
    keep_alive: float
    num_ctx: int = 0
    roomiest_context: int = 0  # the most tokens that memory allowed when it was loaded
    users: int = 0
    idle_since: float = field(default_factory=time.time)
    timer: asyncio.TimerHandle | None = None

    @property
    def expires_at(self) -> float:
        return (time.time() if self.users else self.idle_since) + self.keep_alive


class Lease(Generic[Model]):
    """Keeps a worker loaded until it is released, which may be done more than once."""

    def __init__(self, resident: Resident[Model], on_release: Callable[[], None]) -> None:
        self.resident = resident
        self.worker = resident.worker
        self._on_release: Callable[[], None] | None = on_release

    def release(self) -> None:
        on_release, self._on_release = self._on_release, None
        if on_release:
            on_release()


@dataclass(frozen=True, slots=True)
class Booking(Generic[Model]):
    """What a request needs from the pool. `model` is kept for whoever lists the residents."""

    name: str
    model: Model
    weights: Weights
    engine: EngineSetup | None  # None if the vocabulary is enough
    keep_alive: float = _VOCABULARY_KEEP_ALIVE_SECONDS


class Pool(Generic[Model]):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._models: dict[Weights, Resident[Model]] = {}
        self._vocabularies: dict[Weights, Resident[Model]] = {}
        self._requests: dict[Weights, int] = {}  # admitted, whether or not they have a worker yet
        self._lives: set[asyncio.Task[None]] = set()
        self._leaving: set[asyncio.Task[None]] = set()  # of workers that are saving their prompts
        self._vacancy = asyncio.Event()

    @property
    def residents(self) -> list[Resident[Model]]:
        return [resident for resident in self._models.values() if resident.worker.child.is_alive]

    async def lease(
        self, booking: Booking[Model], prepare: Callable[[Lease[Model]], Awaitable[Result]]
    ) -> tuple[Lease[Model], Result]:
        """Get a loaded worker and `prepare` with it. The caller releases the lease.

        A worker may have died a moment ago without the pool knowing yet. Nothing has been sent to
        the client at this point, so such a request moves to a new worker.
        """
        may_retry = True
        while True:
            lease = await self._admit(booking)
            may_retry = may_retry and lease.worker.is_loaded
            try:
                await lease.worker.wait_until_loaded()
                resident = lease.resident
                resident.roomiest_context = resident.roomiest_context or self._room_for(resident)
                return lease, await prepare(lease)
            except BaseException as error:
                lease.release()
                if not (may_retry and isinstance(error, WorkerDiedError)):
                    raise
                may_retry = False

    async def unload(self, weights: Weights) -> None:
        """Unload now, or when the running requests have ended."""
        for table in (self._models, self._vocabularies):
            if resident := table.get(weights):
                resident.keep_alive = 0
                if not resident.users:
                    self._drop(resident, "it was unloaded")
                    await asyncio.shield(resident.worker.child.life)

    async def settle(self) -> None:
        """Wait until the workers that are leaving have saved their prompts and freed memory."""
        while self._leaving:
            await asyncio.wait(self._leaving)

    async def close(self) -> None:
        for resident in [*self._models.values(), *self._vocabularies.values()]:
            self._drop(resident, "the server is shutting down")
        await asyncio.gather(*self._lives)

    async def _admit(self, booking: Booking[Model]) -> Lease[Model]:
        counted = 1 if booking.engine else 0
        limit = self._settings.slots + self._settings.max_queue
        if self._requests.get(booking.weights, 0) + counted > limit:
            raise BusyError(
                f"server busy: {booking.name} has {limit} requests running or waiting; "
                "try again, or raise OLLAMA_MAX_QUEUE"
            )
        self._count(booking.weights, counted)
        try:
            resident = await self._resident_for(booking)
        except BaseException:
            self._count(booking.weights, -counted)
            raise
        resident.users += 1
        if booking.engine or not resident.worker.load.engine:
            resident.model, resident.keep_alive = booking.model, booking.keep_alive

        def release() -> None:
            self._count(booking.weights, -counted)
            resident.users -= 1
            # Counting tokens borrows a loaded model's worker, but does not keep it loaded.
            if booking.engine or not resident.worker.load.engine:
                resident.idle_since = time.time()
            self._expire_when_due(resident)

        return Lease(resident, release)

    def _count(self, weights: Weights, change: int) -> None:
        if count := self._requests.pop(weights, 0) + change:
            self._requests[weights] = count

    async def _resident_for(self, booking: Booking[Model]) -> Resident[Model]:
        table, limit = self._models, self._settings.max_loaded_models
        if not booking.engine:
            loaded = table.get(booking.weights)
            if loaded and loaded.worker.is_loaded and loaded.worker.child.is_alive:
                return loaded
            table, limit = self._vocabularies, _MOST_VOCABULARIES
        while True:
            for dead in [other for other in table.values() if not other.worker.child.is_alive]:
                self._forget(dead)
            if resident := table.get(booking.weights):
                return resident
            if booking.engine and self._leaving:
                await self.settle()
            elif len(table) < limit:
                resident = table[booking.weights] = self._start(booking)
                return resident
            elif idle := [other for other in table.values() if not other.users]:
                oldest = min(idle, key=lambda other: other.idle_since)
                self._drop(oldest, f"it made room for {booking.name}")
            else:
                self._vacancy.clear()
                await self._vacancy.wait()

    def _start(self, booking: Booking[Model]) -> Resident[Model]:
        if booking.engine:
            log.info("loading %s, with %d threads", booking.name, booking.engine.threads)
        load = Load(booking.name, booking.weights, booking.engine, self._settings.debug)
        resident = Resident(Worker(load, self._grant), booking.model, 0)
        life = resident.worker.child.life
        self._lives.add(life)
        life.add_done_callback(self._lives.discard)
        life.add_done_callback(lambda _: self._forget(resident))
        return resident

    def _expire_when_due(self, resident: Resident[Model]) -> None:
        if resident.timer:
            resident.timer.cancel()
        if resident.users or not resident.worker.child.is_alive:
            return
        self._vacancy.set()
        delay = resident.expires_at - time.time()
        if delay <= 0:
            self._drop(resident, "its keep_alive ran out")
        elif math.isfinite(delay):
            loop = asyncio.get_running_loop()
            resident.timer = loop.call_later(delay, self._expire_when_due, resident)

    def _drop(self, resident: Resident[Model], reason: str) -> None:
        if resident.worker.load.engine:
            log.info("unloading %s: %s", resident.worker.name, reason)
            self._leaving.add(resident.worker.child.life)
            resident.worker.child.life.add_done_callback(self._leaving.discard)
        resident.worker.stop(reason)
        self._forget(resident)

    def _forget(self, resident: Resident[Model]) -> None:
        table = self._models if resident.worker.load.engine else self._vocabularies
        if table.get(resident.worker.load.weights) is resident:
            del table[resident.worker.load.weights]
        if resident.timer:
            resident.timer.cancel()
        self._vacancy.set()

    def _spare_bytes(self) -> int:
        mapped = sum(resident.worker.footprint.mapped_bytes for resident in self.residents)
        return machine.free_memory() - mapped

    def _room_for(self, resident: Resident[Model]) -> int:
        footprint = resident.worker.footprint
        affordable = fit.affordable_cells(footprint.bytes_per_cell, self._spare_bytes())
        return max(footprint.cells, affordable)

    def _grant(self, demand: Demand, footprint: Footprint) -> int:
        cells = fit.grant_cells(demand, footprint.bytes_per_cell, self._spare_bytes())
        if cells < demand.essential:
            log.warning(
                "there is memory for %d of the %d KV cells in demand, so requests take turns",
                cells,
                demand.essential,
            )
        return cells
