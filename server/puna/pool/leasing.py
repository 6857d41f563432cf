"""Gives each request a loaded worker, within the queue's limit."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from puna.config import Settings
from puna.errors import BusyError, WorkerDiedError
from puna.pool.loading import Loader
from puna.pool.processes import Processes
from puna.pool.residents import Booking, Lease, Model, Resident
from puna.pool.roster import Roster
from puna.worker.messages import Weights

Result = TypeVar("Result")
MakeLoader = Callable[[Settings, Roster[Model], Roster[Model], Processes], Loader[Model]]

# Starting a process takes a core from the compute threads, so it waits for a lull this long.
_LULL_SECONDS = 2


@dataclass(slots=True)
class _Arrival(Generic[Model]):
    """A load, which its requests share. Its own lease keeps the model until they all have one."""

    task: asyncio.Task[Lease[Model]]
    waiters: int = 0


class Pool(Generic[Model]):
    def __init__(self, settings: Settings, make_loader: MakeLoader[Model] = Loader) -> None:
        """Needs a running event loop."""
        self._most_requests = settings.slots * settings.most_replicas + settings.max_queue
        self._models: Roster[Model] = Roster()
        self._vocabularies: Roster[Model] = Roster()
        self._processes = Processes(settings)
        self._loader = make_loader(settings, self._models, self._vocabularies, self._processes)
        self._arrivals: dict[tuple[Weights, bool], _Arrival[Model]] = {}
        self._requests: dict[Weights, int] = {}  # admitted, whether or not they have a worker yet
        self._lull: asyncio.TimerHandle | None = None

    @property
    def residents(self) -> list[Resident[Model]]:
        return self._models.residents

    async def lease(
        self, booking: Booking[Model], prepare: Callable[[Lease[Model]], Awaitable[Result]]
    ) -> tuple[Lease[Model], Result]:
        """Get a loaded worker and `prepare` with it. The caller releases the lease.

        A worker may have died a moment ago without the pool knowing yet. Nothing has been sent to
        the client at this point, so such a request moves to a new worker.
        """
        may_retry = True
        while True:
            lease, was_loaded = await self._admit(booking)
            try:
                return lease, await prepare(lease)
            except BaseException as error:
                lease.release()
                if not (may_retry and was_loaded and isinstance(error, WorkerDiedError)):
                    raise
                may_retry = False

    async def unload(self, weights: Weights) -> None:
        """Unload now, or when the running requests have ended. Its crashes are forgotten too."""
        twins = [replace(weights, is_embedding_apart=each) for each in (False, True)]
        for twin in twins:
            self._loader.crashes.forget(twin)
        for roster in (self._models, self._vocabularies):
            for resident in [each for twin in twins for each in roster.stretches_of(twin)]:
                resident.dismiss()
                if not resident.users:
                    roster.drop(resident, "it was unloaded")
                    await asyncio.shield(resident.worker.child.life)

    async def settle(self) -> None:
        """Wait until the workers that are leaving have saved their prompts and freed memory."""
        await self._models.settle()

    async def close(self, saving_seconds: float) -> None:
        for roster in (self._models, self._vocabularies):
            for resident in roster.residents:
                roster.drop(resident, "the server is shutting down")
        self._processes.close()
        await self._processes.ended(saving_seconds)
        await self._models.settle()

    async def _admit(self, booking: Booking[Model]) -> tuple[Lease[Model], bool]:
        """Also says whether the worker was loaded already."""
        asked_at, counted = time.monotonic(), 1 if booking.engine else 0
        if self._requests.get(booking.weights, 0) + counted > self._most_requests:
            raise BusyError(
                f"server busy: {booking.name} has {self._most_requests} requests running or "
                "waiting; try again, or raise OLLAMA_MAX_QUEUE"
            )

        def hold(resident: Resident[Model]) -> Lease[Model]:
            is_model = bool(resident.worker.load.engine)
            # Counting tokens borrows a loaded model's worker, but does not keep it loaded.
            is_own = is_model == bool(booking.engine)
            if is_own:
                resident.take_note_of(booking, asked_at)

            def on_release() -> None:
                self._count(booking.weights, -counted)
                if is_own:
                    resident.idle_since = time.time()

            return (self._models if is_model else self._vocabularies).hold(resident, on_release)

        self._count(booking.weights, counted)
        try:
            if resident := await self._loaded(booking):
                return hold(resident), True
            return await self._await_arrival(booking, hold), False
        except BaseException:
            self._count(booking.weights, -counted)
            raise

    async def _loaded(self, booking: Booking[Model]) -> Resident[Model] | None:
        """The worker that can take this request without a load, if there is one."""
        while (resident := self._models.get(booking.weights)) and resident.worker.is_loaded:
            if (booking.weights, True) in self._arrivals:
                break
            if not resident.users and resident.is_misplaced_for(booking):
                self._models.drop(resident, "a request asked for another num_gpu or main_gpu")
            # A task that has a lease already would be waiting for itself.
            elif not resident.is_closed or asyncio.current_task() in resident.users:
                return resident
            elif booking.engine:
                await self._models.changed()
            else:
                break
        resident = None if booking.engine else self._vocabularies.get(booking.weights)
        return resident if resident and resident.worker.is_loaded else None

    async def _await_arrival(
        self, booking: Booking[Model], hold: Callable[[Resident[Model]], Lease[Model]]
    ) -> Lease[Model]:
        key = booking.weights, bool(booking.engine)
        if not (arrival := self._arrivals.get(key)):
            arrival = self._arrivals[key] = _Arrival(
                asyncio.create_task(self._loader.load(booking))
            )
            arrival.task.add_done_callback(lambda _: self._end_arrival(key, arrival))
        arrival.waiters += 1
        try:
            await asyncio.wait([arrival.task])
            return hold(arrival.task.result().resident)
        finally:
            arrival.waiters -= 1
            if arrival.task.done():
                self._end_arrival(key, arrival)
            elif not (arrival.waiters or self._models.get(booking.weights)):
                # Nobody wants it now, so it evicts nothing. A load that has begun goes on.
                del self._arrivals[key]
                arrival.task.cancel()

    def _end_arrival(self, key: tuple[Weights, bool], arrival: _Arrival[Model]) -> None:
        if self._arrivals.get(key) is arrival:
            del self._arrivals[key]
        if not (arrival.waiters or arrival.task.cancelled() or arrival.task.exception()):
            arrival.task.result().resident.idle_since = time.time()
            arrival.task.result().release()
        self._await_lull()

    def _count(self, weights: Weights, change: int) -> None:
        if count := self._requests.pop(weights, 0) + change:
            self._requests[weights] = count
        self._await_lull()

    def _await_lull(self) -> None:
        if self._lull:
            self._lull.cancel()
        if not (self._requests or self._arrivals):
            loop = asyncio.get_running_loop()
            self._lull = loop.call_later(_LULL_SECONDS, self._processes.replenish)
