"""Gives each request a loaded worker, within the queue's limit."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from puna.config import Settings
from puna.errors import BusyError, WorkerDiedError
from puna.messages.worker import Weights
from puna.pool.loaded_models import Lease, LoadedModel, LoadedModels, LoadRequest
from puna.pool.loader import Loader
from puna.pool.processes import Processes

Result = TypeVar("Result")
MakeLoader = Callable[[Settings, LoadedModels, LoadedModels, Processes], Loader]

# Starting a process takes a core from the compute threads, so it waits for a lull this long.
_LULL_SECONDS = 2


@dataclass(slots=True)
class _PendingLoad:
    """A load, which its requests share. Its own lease keeps the model until they all have one."""

    task: asyncio.Task[Lease]
    waiters: int = 0


class Pool:
    def __init__(self, settings: Settings, make_loader: MakeLoader = Loader) -> None:
        """Needs a running event loop."""
        self._most_requests = settings.slots * settings.most_replicas + settings.max_queue
        self._models: LoadedModels = LoadedModels()
        self._vocabularies: LoadedModels = LoadedModels()
        self._processes = Processes(settings)
        self._loader = make_loader(settings, self._models, self._vocabularies, self._processes)
        self._pending_loads: dict[tuple[Weights, bool], _PendingLoad] = {}
        self._requests: dict[Weights, int] = {}  # admitted, whether or not they have a worker yet
        self._lull: asyncio.TimerHandle | None = None

    @property
    def loaded_models(self) -> list[LoadedModel]:
        return self._models.loaded_models

    async def lease(
        self,
        load_request: LoadRequest,
        prepare: Callable[[Lease], Awaitable[Result]],
    ) -> tuple[Lease, Result]:
        """Get a loaded worker and `prepare` with it. The caller releases the lease.

        A worker may have died a moment ago without the pool knowing yet. Nothing has been sent to
        the client at this point, so such a request moves to a new worker.
        """
        may_retry = True
        while True:
            lease, was_loaded = await self._admit(load_request)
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
        for models in (self._models, self._vocabularies):
            for loaded_model in [each for twin in twins for each in models.rope_variants_of(twin)]:
                loaded_model.dismiss()
                if not loaded_model.users:
                    models.drop(loaded_model, "it was unloaded")
                    await asyncio.shield(loaded_model.worker.child.life)

    async def settle(self) -> None:
        """Wait until the workers that are leaving have saved their prompts and freed memory."""
        await self._models.settle()

    async def close(self, saving_seconds: float) -> None:
        for models in (self._models, self._vocabularies):
            for loaded_model in models.loaded_models:
                models.drop(loaded_model, "the server is shutting down")
        self._processes.close()
        await self._processes.ended(saving_seconds)
        await self._models.settle()

    async def _admit(self, load_request: LoadRequest) -> tuple[Lease, bool]:
        """Also says whether the worker was loaded already."""
        asked_at, counted = time.monotonic(), 1 if load_request.engine else 0
        if self._requests.get(load_request.weights, 0) + counted > self._most_requests:
            raise BusyError(
                f"server busy: {load_request.name} has {self._most_requests} requests running or "
                "waiting; try again, or raise OLLAMA_MAX_QUEUE"
            )

        def hold(loaded_model: LoadedModel) -> Lease:
            is_model = bool(loaded_model.worker.load.engine)
            # Counting tokens borrows a loaded model's worker, but does not keep it loaded.
            is_own = is_model == bool(load_request.engine)
            if is_own:
                loaded_model.take_note_of(load_request, asked_at)

            def on_release() -> None:
                self._count(load_request.weights, -counted)
                if is_own:
                    loaded_model.idle_since = time.time()

            return (self._models if is_model else self._vocabularies).hold(loaded_model, on_release)

        self._count(load_request.weights, counted)
        try:
            if loaded_model := await self._loaded(load_request):
                return hold(loaded_model), True
            return await self._await_load(load_request, hold), False
        except BaseException:
            self._count(load_request.weights, -counted)
            raise

    async def _loaded(self, load_request: LoadRequest) -> LoadedModel | None:
        """The worker that can take this request without a load, if there is one."""
        while (
            loaded_model := self._models.get(load_request.weights)
        ) and loaded_model.worker.is_loaded:
            if (load_request.weights, True) in self._pending_loads:
                break
            if not loaded_model.users and loaded_model.is_misplaced_for(load_request):
                self._models.drop(loaded_model, "a request asked for another num_gpu or main_gpu")
            # A task that has a lease already would be waiting for itself.
            elif not loaded_model.is_closed or asyncio.current_task() in loaded_model.users:
                return loaded_model
            elif load_request.engine:
                await self._models.changed()
            else:
                break
        loaded_model = None if load_request.engine else self._vocabularies.get(load_request.weights)
        return loaded_model if loaded_model and loaded_model.worker.is_loaded else None

    async def _await_load(
        self,
        load_request: LoadRequest,
        hold: Callable[[LoadedModel], Lease],
    ) -> Lease:
        key = load_request.weights, bool(load_request.engine)
        if not (pending := self._pending_loads.get(key)):
            pending = self._pending_loads[key] = _PendingLoad(
                asyncio.create_task(self._loader.load(load_request))
            )
            pending.task.add_done_callback(lambda _: self._end_load(key, pending))
        pending.waiters += 1
        try:
            await asyncio.wait([pending.task])
            return hold(pending.task.result().loaded_model)
        finally:
            pending.waiters -= 1
            if pending.task.done():
                self._end_load(key, pending)
            elif not (pending.waiters or self._models.get(load_request.weights)):
                # Nobody wants it now, so it evicts nothing. A load that has begun goes on.
                del self._pending_loads[key]
                pending.task.cancel()

    def _end_load(self, key: tuple[Weights, bool], pending: _PendingLoad) -> None:
        if self._pending_loads.get(key) is pending:
            del self._pending_loads[key]
        if not (pending.waiters or pending.task.cancelled() or pending.task.exception()):
            pending.task.result().loaded_model.idle_since = time.time()
            pending.task.result().release()
        self._await_lull()

    def _count(self, weights: Weights, change: int) -> None:
        if count := self._requests.pop(weights, 0) + change:
            self._requests[weights] = count
        self._await_lull()

    def _await_lull(self) -> None:
        if self._lull:
            self._lull.cancel()
        if not (self._requests or self._pending_loads):
            loop = asyncio.get_running_loop()
            self._lull = loop.call_later(_LULL_SECONDS, self._processes.replenish)
