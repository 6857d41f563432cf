"""What a request asks of the pool, and the loaded models that it gets: leases, keep_alive and
eviction.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from puna.catalog.model import Model
from puna.gguf.header import Header
from puna.messages.sizes import count_layers
from puna.messages.worker import EngineSetup, Weights
from puna.pool.estimate import PlacementOptions
from puna.pool.worker_client import WorkerClient

log = logging.getLogger(__name__)


_MOMENT_SECONDS = 10

# How long a waiting model lets a busy one take new requests. Closing it at once would swap the two
# for every request, when a moment's wait often finds one idle.
_PATIENCE_SECONDS = 2


@dataclass(frozen=True, slots=True)
class LoadRequest:
    """What a request needs from the pool. `model` is kept for whoever lists the residents."""

    name: str
    model: Model
    weights: Weights
    engine: EngineSetup | None  # None if the vocabulary is enough
    keep_alive: float | None = None  # None leaves a loaded model's duration alone.
    header: Header | None = None  # with an engine
    placement: PlacementOptions = field(default_factory=PlacementOptions)

    def loads_as(self, other: "LoadRequest") -> bool:
        """Whether both are for one model, unchanged, with the same options for its load."""
        own = self.weights, self.engine, self.placement, self.model
        return own == (other.weights, other.engine, other.placement, other.model)


@dataclass(eq=False, slots=True)
class LoadedModel:
    """A worker in the pool, with what its requests last said."""

    worker: WorkerClient
    model: Model
    keep_alive: float
    told_at: float = 0  # when keep_alive was given
    least_stay: float = 0  # It overrides a shorter keep_alive until the next lease.
    placement: PlacementOptions | None = None  # by which it was placed, if there are GPUs
    layers: int = 0  # of the whole model, if it was measured
    warnings: list[str] = field(default_factory=list)  # of its load, for every reply
    num_ctx: int = 0
    max_affordable_context: int = 0  # the most tokens that memory allowed when it was loaded
    users: list[object] = field(default_factory=list)  # the task that took each lease
    is_closed: bool = False  # to new requests, as another model is waiting for its place
    idle_since: float = field(default_factory=time.time)
    timer: asyncio.TimerHandle | None = None

    @property
    def expires_at(self) -> float:
        stay = max(self.keep_alive, self.least_stay)
        return (time.time() if self.users else self.idle_since) + stay

    def take_note_of(self, load_request: LoadRequest, asked_at: float) -> None:
        """A request that waited for its lease does not undo what a later one has said."""
        if asked_at >= self.told_at:
            self.model, self.least_stay = load_request.model, 0
            if load_request.keep_alive is not None:
                self.keep_alive, self.told_at = load_request.keep_alive, asked_at

    def dismiss(self, *, for_good: bool = False) -> None:
        """It leaves when it is next idle. Unless `for_good`, a later keep_alive can keep it on."""
        self.keep_alive = self.least_stay = 0
        self.told_at = math.inf if for_good else max(self.told_at, time.monotonic())

    def is_misplaced_for(self, load_request: LoadRequest) -> bool:
        """A request that names no placement takes the model where it is."""
        asked, setup = load_request.placement, self.worker.load.engine
        if not (self.placement and setup):
            return False
        if asked.main_gpu not in (None, self.placement.main_gpu or 0):
            return True
        if asked.layers is None or asked.layers == self.placement.layers:
            return False
        return min(asked.layers, self.layers or asked.layers) != count_layers(setup.split)

    def warnings_for(self, load_request: LoadRequest) -> list[str]:
        setup = self.worker.load.engine
        assert setup
        assert load_request.engine
        if self.is_misplaced_for(load_request) or load_request.engine.use_mmap not in (
            None,
            setup.use_mmap,
        ):
            late = "num_gpu, main_gpu and use_mmap take effect when the model is next loaded."
            return [*self.warnings, late]
        return self.warnings


class Lease:
    """Keeps a worker loaded until it is released, which may be done more than once."""

    def __init__(self, loaded_model: LoadedModel, on_release: Callable[[], None]) -> None:
        self.loaded_model = loaded_model
        self.worker = loaded_model.worker
        self._on_release: Callable[[], None] | None = on_release

    def release(self) -> None:
        on_release, self._on_release = self._on_release, None
        if on_release:
            on_release()

    def release_for_a_moment(self) -> None:
        """Between the steps of one job, so that a keep_alive of 0 does not load it for each."""
        if not math.isinf(self.loaded_model.told_at):
            self.loaded_model.least_stay = _MOMENT_SECONDS
        self.release()


class LoadedModels:
    def __init__(self) -> None:
        self._loaded_models: dict[Weights, LoadedModel] = {}
        self._leaving: set[asyncio.Task[None]] = set()  # of workers that still hold memory
        self._change = asyncio.Event()

    @property
    def loaded_models(self) -> list[LoadedModel]:
        return [each for each in self._loaded_models.values() if each.worker.child.is_alive]

    def get(self, weights: Weights) -> LoadedModel | None:
        loaded_model = self._loaded_models.get(weights)
        return loaded_model if loaded_model and loaded_model.worker.child.is_alive else None

    def rope_variants_of(self, weights: Weights) -> list[LoadedModel]:
        """The workers that have these weights, under whatever RoPE options."""
        own = weights.without_rope_overrides
        return [
            each
            for each in self.loaded_models
            if each.worker.load.weights.without_rope_overrides == own
        ]

    def add(self, loaded_model: LoadedModel) -> None:
        self._loaded_models[loaded_model.worker.load.weights] = loaded_model
        loaded_model.worker.child.life.add_done_callback(lambda _: self._forget(loaded_model))

    def hold(
        self, loaded_model: LoadedModel, on_release: Callable[[], None] = lambda: None
    ) -> Lease:
        user = asyncio.current_task()
        loaded_model.users.append(user)

        def release() -> None:
            loaded_model.users.remove(user)
            on_release()
            self._expire_when_due(loaded_model)

        return Lease(loaded_model, release)

    def drop(self, loaded_model: LoadedModel, reason: str) -> None:
        worker = loaded_model.worker
        if worker.load.engine and worker.is_loaded:
            log.info("unloading %s: %s", worker.name, reason)
        self._leaving.add(worker.child.life)
        worker.child.life.add_done_callback(self._leaving.discard)
        worker.stop(reason)
        self._forget(loaded_model)

    def drop_idle(self, candidates: list[LoadedModel], name: str) -> bool:
        """The one idle for longest, but last one that was asked to stay for ever. False if none."""
        idle = [loaded_model for loaded_model in candidates if not loaded_model.users]
        if idle:
            first = min(idle, key=lambda each: (math.isinf(each.keep_alive), each.idle_since))
            self.drop(first, f"it made room for {name}")
        return bool(idle)

    async def vacate(self, candidates: list[LoadedModel], name: str) -> None:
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

    def _expire_when_due(self, loaded_model: LoadedModel) -> None:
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

    def _forget(self, loaded_model: LoadedModel) -> None:
        if self._loaded_models.get(loaded_model.worker.load.weights) is loaded_model:
            del self._loaded_models[loaded_model.worker.load.weights]
        if loaded_model.timer:
            loaded_model.timer.cancel()
        self._announce()

    def _announce(self) -> None:
        self._change.set()
        self._change = asyncio.Event()
