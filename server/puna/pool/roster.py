"""The workers of one kind, from their start to their exit: keep_alive and eviction."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic

from puna.pool.residents import Lease, Model, Resident
from puna.worker.messages import Weights

log = logging.getLogger(__name__)

# How long a waiting model lets a busy one take new requests. Closing it at once would swap the two
# for every request, when a moment's wait often finds one idle.
_PATIENCE_SECONDS = 2


class Roster(Generic[Model]):
    def __init__(self) -> None:
        self._residents: dict[Weights, Resident[Model]] = {}
        self._leaving: set[asyncio.Task[None]] = set()  # of workers that still hold memory
        self._change = asyncio.Event()

    @property
    def residents(self) -> list[Resident[Model]]:
        return [each for each in self._residents.values() if each.worker.child.is_alive]

    def get(self, weights: Weights) -> Resident[Model] | None:
        resident = self._residents.get(weights)
        return resident if resident and resident.worker.child.is_alive else None

    def stretches_of(self, weights: Weights) -> list[Resident[Model]]:
        """The workers that have these weights, under whatever RoPE options."""
        own = weights.unstretched
        return [each for each in self.residents if each.worker.load.weights.unstretched == own]

    def add(self, resident: Resident[Model]) -> None:
        self._residents[resident.worker.load.weights] = resident
        resident.worker.child.life.add_done_callback(lambda _: self._forget(resident))

    def hold(
        self, resident: Resident[Model], on_release: Callable[[], None] = lambda: None
    ) -> Lease[Model]:
        user = asyncio.current_task()
        resident.users.append(user)

        def release() -> None:
            resident.users.remove(user)
            on_release()
            self._expire_when_due(resident)

        return Lease(resident, release)

    def drop(self, resident: Resident[Model], reason: str) -> None:
        worker = resident.worker
        if worker.load.engine and worker.is_loaded:
            log.info("unloading %s: %s", worker.name, reason)
        self._leaving.add(worker.child.life)
        worker.child.life.add_done_callback(self._leaving.discard)
        worker.stop(reason)
        self._forget(resident)

    def drop_idle(self, candidates: list[Resident[Model]], name: str) -> bool:
        """The one idle for longest, but last one that was asked to stay for ever. False if none."""
        idle = [resident for resident in candidates if not resident.users]
        if idle:
            first = min(idle, key=lambda each: (math.isinf(each.keep_alive), each.idle_since))
            self.drop(first, f"it made room for {name}")
        return bool(idle)

    async def vacate(self, candidates: list[Resident[Model]], name: str) -> None:
        """Wait until one of these has gone. None is stopped in a reply, and none stays for ever."""
        closing_at = time.monotonic() + _PATIENCE_SECONDS
        try:
            while all(each.worker.child.is_alive for each in candidates):
                if self.drop_idle(candidates, name):
                    break
                still_open = [each for each in candidates if not each.is_closed]
                if still_open and time.monotonic() >= closing_at:
                    quietest = min(still_open, key=lambda each: len(each.users))
                    quietest.is_closed = True
                    closing_at += _PATIENCE_SECONDS
                    log.info(
                        "%s will make room for %s after its replies", quietest.worker.name, name
                    )
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(
                        closing_at - time.monotonic() if still_open else None
                    ):
                        await self.changed()
        finally:
            for resident in candidates:
                resident.is_closed = False
            self._announce()
        await self.settle()

    async def changed(self) -> None:
        """Wait until a resident is idle, open again or gone."""
        await self._change.wait()

    async def settle(self) -> None:
        while self._leaving:
            await asyncio.wait(self._leaving)

    def _expire_when_due(self, resident: Resident[Model]) -> None:
        if resident.timer:
            resident.timer.cancel()
        if resident.users or not resident.worker.child.is_alive:
            return
        self._announce()
        delay = resident.expires_at - time.time()
        if delay <= 0:
            self.drop(resident, "its keep_alive ran out")
        elif math.isfinite(delay):
            loop = asyncio.get_running_loop()
            resident.timer = loop.call_later(delay, self._expire_when_due, resident)

    def _forget(self, resident: Resident[Model]) -> None:
        if self._residents.get(resident.worker.load.weights) is resident:
            del self._residents[resident.worker.load.weights]
        if resident.timer:
            resident.timer.cancel()
        self._announce()

    def _announce(self) -> None:
        self._change.set()
        self._change = asyncio.Event()
