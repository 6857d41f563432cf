"""The workers of one kind, from their start to their exit: keep_alive and eviction."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic

from puna.pool.residents import Lease, LoadedModel, ModelT
from puna.worker.messages import Weights

log = logging.getLogger(__name__)

# How long a waiting model lets a busy one take new requests. Closing it at once would swap the two
# for every request, when a moment's wait often finds one idle.
_PATIENCE_SECONDS = 2


class LoadedModels(Generic[ModelT]):
    def __init__(self) -> None:
        self._loaded_models: dict[Weights, LoadedModel[ModelT]] = {}
        self._leaving: set[asyncio.Task[None]] = set()  # of workers that still hold memory
        self._change = asyncio.Event()

    @property
    def loaded_models(self) -> list[LoadedModel[ModelT]]:
        return [each for each in self._loaded_models.values() if each.worker.child.is_alive]

    def get(self, weights: Weights) -> LoadedModel[ModelT] | None:
        loaded_model = self._loaded_models.get(weights)
        return loaded_model if loaded_model and loaded_model.worker.child.is_alive else None

    def rope_variants_of(self, weights: Weights) -> list[LoadedModel[ModelT]]:
        """The workers that have these weights, under whatever RoPE options."""
        own = weights.without_rope_overrides
        return [
            each
            for each in self.loaded_models
            if each.worker.load.weights.without_rope_overrides == own
        ]

    def add(self, loaded_model: LoadedModel[ModelT]) -> None:
        self._loaded_models[loaded_model.worker.load.weights] = loaded_model
        loaded_model.worker.child.life.add_done_callback(lambda _: self._forget(loaded_model))

    def hold(
        self, loaded_model: LoadedModel[ModelT], on_release: Callable[[], None] = lambda: None
    ) -> Lease[ModelT]:
        user = asyncio.current_task()
        loaded_model.users.append(user)

        def release() -> None:
            loaded_model.users.remove(user)
            on_release()
            self._expire_when_due(loaded_model)

        return Lease(loaded_model, release)

    def drop(self, loaded_model: LoadedModel[ModelT], reason: str) -> None:
        worker = loaded_model.worker
        if worker.load.engine and worker.is_loaded:
            log.info("unloading %s: %s", worker.name, reason)
        self._leaving.add(worker.child.life)
        worker.child.life.add_done_callback(self._leaving.discard)
        worker.stop(reason)
        self._forget(loaded_model)

    def drop_idle(self, candidates: list[LoadedModel[ModelT]], name: str) -> bool:
        """The one idle for longest, but last one that was asked to stay for ever. False if none."""
        idle = [loaded_model for loaded_model in candidates if not loaded_model.users]
        if idle:
            first = min(idle, key=lambda each: (math.isinf(each.keep_alive), each.idle_since))
            self.drop(first, f"it made room for {name}")
        return bool(idle)

    async def vacate(self, candidates: list[LoadedModel[ModelT]], name: str) -> None:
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
            for loaded_model in candidates:
                loaded_model.is_closed = False
            self._announce()
        await self.settle()

    async def changed(self) -> None:
        """Wait until a resident is idle, open again or gone."""
        await self._change.wait()

    async def settle(self) -> None:
        while self._leaving:
            await asyncio.wait(self._leaving)

    def _expire_when_due(self, loaded_model: LoadedModel[ModelT]) -> None:
        if loaded_model.timer:
            loaded_model.timer.cancel()
        if loaded_model.users or not loaded_model.worker.child.is_alive:
            return
        self._announce()
        delay = loaded_model.expires_at - time.time()
        if delay <= 0:
            self.drop(loaded_model, "its keep_alive ran out")
        elif math.isfinite(delay):
            loop = asyncio.get_running_loop()
            loaded_model.timer = loop.call_later(delay, self._expire_when_due, loaded_model)

    def _forget(self, loaded_model: LoadedModel[ModelT]) -> None:
        if self._loaded_models.get(loaded_model.worker.load.weights) is loaded_model:
            del self._loaded_models[loaded_model.worker.load.weights]
        if loaded_model.timer:
            loaded_model.timer.cancel()
        self._announce()

    def _announce(self) -> None:
        self._change.set()
        self._change = asyncio.Event()
