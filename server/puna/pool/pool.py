"""Gives each request a loaded worker, within the queue's limit."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from puna.config import Settings
from puna.errors import BusyError, WorkerDiedError
from puna.messages.worker import Weights
from puna.pool.forecast import Forecast
from puna.pool.loaded_models import (
    Lease,
    LoadedModel,
    LoadedModels,
    LoadRequest,
    VocabularyRequest,
    WorkerRequest,
)
from puna.pool.loader import DRAFT_FAILED, Loader
from puna.pool.processes import Processes

Result = TypeVar("Result")
MakeLoader = Callable[[Settings, LoadedModels, LoadedModels, Processes], Loader]
_LoadKey = tuple[Weights, type[WorkerRequest]]

# Starting a process takes a core from the compute threads, so it waits for this much quiet.
_QUIET_SECONDS = 2


@dataclass(slots=True)
class _PendingLoad:
    """A load that requests share. Its own lease keeps the model until each of them has one."""

    task: asyncio.Task[Lease]
    waiters: int = 0


class Pool:
    def __init__(self, settings: Settings, make_loader: MakeLoader = Loader) -> None:
        """This needs a running event loop."""
        self._max_requests = settings.slots * settings.most_replicas + settings.max_queue
        self._models = LoadedModels()
        self._vocabularies = LoadedModels()
        self._processes = Processes(settings)
        self._loader = make_loader(settings, self._models, self._vocabularies, self._processes)
        self._pending_loads: dict[_LoadKey, _PendingLoad] = {}
        self._requests: dict[Weights, int] = {}  # It counts those that await a load too.
        self._spare_timer: asyncio.TimerHandle | None = None

    @property
    def loaded_models(self) -> list[LoadedModel]:
        return self._models.alive

    async def lease(
        self, request: WorkerRequest, prepare: Callable[[Lease], Awaitable[Result]]
    ) -> tuple[Lease, Result]:
        """Get a loaded worker and `prepare` with it. The caller releases the lease.

        A worker may have died a moment ago without the pool knowing yet. Nothing has been sent to
        the client at this point, so such a request moves to a new worker.
        """
        may_retry = True
        while True:
            if isinstance(request, VocabularyRequest):
                lease, was_loaded = await self._admit_vocabulary(request)
            else:
                lease, was_loaded = await self._admit(request)
            try:
                return lease, await prepare(lease)
            except BaseException as error:
                lease.release()
                if not (may_retry and was_loaded and isinstance(error, WorkerDiedError)):
                    raise
                may_retry = False

    def known_context(self, request: LoadRequest, wanted: int) -> int | None:
        """Return the tokens that memory has room for, if that is known without measuring."""
        if loaded := self._loaded_model(request.weights):
            return loaded.max_affordable_context
        return wanted if self._loader.is_sure_to_hold(request, wanted) else None

    async def forecast(self, request: LoadRequest) -> Forecast | None:
        """Say what a load would give. There is no answer on a cluster."""
        try:
            return await self._loader.forecast(request)
        except WorkerDiedError as error:
            if not request.has_draft:
                raise
            plain = await self._loader.forecast(request.without_drafts())
            warning = DRAFT_FAILED.format(error)
            return plain and replace(plain, warnings=(*plain.warnings, warning))

    async def unload(self, weights: Weights) -> None:
        """Unload a model now, or once its running requests have ended, and forget its crashes."""
        twins = [replace(weights, is_embedding_apart=each) for each in (False, True)]
        for twin in twins:
            self._loader.crashes.forget(twin)
        for models in (self._models, self._vocabularies):
            for loaded in [each for twin in twins for each in models.rope_variants_of(twin)]:
                loaded.dismiss()
                if not loaded.users:
                    models.drop(loaded, "it was unloaded")
                    await asyncio.shield(loaded.worker.child.life)

    async def settle(self) -> None:
        """Wait until the workers that are leaving have saved their prompts and freed memory."""
        await self._models.settle()

    async def close(self, saving_seconds: float) -> None:
        for models in (self._models, self._vocabularies):
            for loaded in models.alive:
                models.drop(loaded, "the server is shutting down")
        self._processes.close()
        await self._processes.ended(saving_seconds)
        await self._models.settle()

    async def _admit(self, request: LoadRequest) -> tuple[Lease, bool]:
        """Return a lease on the model, and whether the model was loaded already."""
        asked_at, weights = time.monotonic(), request.weights
        if self._requests.get(weights, 0) >= self._max_requests:
            raise BusyError(
                f"server busy: {request.name} has {self._max_requests} requests running or "
                "waiting; try again, or raise OLLAMA_MAX_QUEUE"
            )

        def hold(loaded: LoadedModel) -> Lease:
            def on_release() -> None:
                self._count(weights, -1)
                loaded.idle_since = time.time()

            loaded.renew(request.model, request.keep_alive, asked_at)
            return self._models.hold(loaded, on_release)

        self._count(weights, 1)
        try:
            while loaded := self._loaded_model(weights):
                if not loaded.users and loaded.is_misplaced_for(request):
                    self._models.drop(loaded, "a request asked for another num_gpu or main_gpu")
                elif _is_open(loaded):
                    return hold(loaded), True
                else:
                    await self._models.changed()
            return await self._await_load(request, hold), False
        except BaseException:
            self._count(weights, -1)
            raise

    async def _admit_vocabulary(self, request: VocabularyRequest) -> tuple[Lease, bool]:
        """Borrowing a loaded model's worker takes no place in its queue, and does not renew it."""
        asked_at = time.monotonic()

        def hold(loaded: LoadedModel) -> Lease:
            def on_release() -> None:
                self._start_spare_when_idle()
                loaded.idle_since = time.time()

            loaded.renew(request.model, None, asked_at)
            return self._vocabularies.hold(loaded, on_release)

        self._start_spare_when_idle()
        if (loaded := self._loaded_model(request.weights)) and _is_open(loaded):
            return self._models.hold(loaded, self._start_spare_when_idle), True
        if (loaded := self._vocabularies.get(request.weights)) and loaded.worker.is_loaded:
            return hold(loaded), True
        return await self._await_load(request, hold), False

    def _loaded_model(self, weights: Weights) -> LoadedModel | None:
        loaded, is_loading = (
            self._models.get(weights),
            (weights, LoadRequest) in self._pending_loads,
        )
        return loaded if loaded and loaded.worker.is_loaded and not is_loading else None

    async def _await_load(
        self, request: WorkerRequest, hold: Callable[[LoadedModel], Lease]
    ) -> Lease:
        key = request.weights, type(request)
        if not (pending := self._pending_loads.get(key)):
            task = asyncio.create_task(self._loader.load(request))
            pending = self._pending_loads[key] = _PendingLoad(task)
            task.add_done_callback(lambda _: self._end_load(key, pending))
        pending.waiters += 1
        try:
            await asyncio.wait([pending.task])
            return hold(pending.task.result().loaded_model)
        finally:
            pending.waiters -= 1
            if pending.task.done():
                self._end_load(key, pending)
            elif not (pending.waiters or self._models.get(request.weights)):
                # Nobody wants the model now, so it must evict nothing. A load under way goes on.
                del self._pending_loads[key]
                pending.task.cancel()

    def _end_load(self, key: _LoadKey, pending: _PendingLoad) -> None:
        if self._pending_loads.get(key) is pending:
            del self._pending_loads[key]
        if not (pending.waiters or pending.task.cancelled() or pending.task.exception()):
            pending.task.result().loaded_model.idle_since = time.time()
            pending.task.result().release()
        self._start_spare_when_idle()

    def _count(self, weights: Weights, change: int) -> None:
        if count := self._requests.pop(weights, 0) + change:
            self._requests[weights] = count
        self._start_spare_when_idle()

    def _start_spare_when_idle(self) -> None:
        if self._spare_timer:
            self._spare_timer.cancel()
        if not (self._requests or self._pending_loads):
            loop = asyncio.get_running_loop()
            self._spare_timer = loop.call_later(_QUIET_SECONDS, self._processes.start_spare)


def _is_open(loaded: LoadedModel) -> bool:
    """A closed model still serves a task that has a lease, which would else wait for itself."""
    return not loaded.is_closed or asyncio.current_task() in loaded.users
