"""What a request asks of the pool, and the loaded models: leases, keep_alive and eviction."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from puna.catalog.model import Model
from puna.gguf.header import Header
from puna.messages.sizes import Footprint, MemoryNeeds, readable
from puna.messages.worker import EngineSetup, Weights
from puna.pool.planner import PlacementOptions
from puna.pool.worker_client import WorkerClient

log = logging.getLogger(__name__)

_MOMENT_SECONDS = 10

# A model that waits for room lets a busy one take new requests for this long. Closing the busy one
# at once would swap the two for every request, when a moment's wait often finds it idle.
_GRACE_SECONDS = 2


@dataclass(frozen=True, slots=True)
class LoadRequest:
    """Asks the pool for a loaded model. Two of these are equal if they would load it alike."""

    name: str = field(compare=False)
    model: Model
    weights: Weights
    engine: EngineSetup
    keep_alive: float | None = field(compare=False)  # None leaves the present duration alone.
    header: Header = field(compare=False)
    placement: PlacementOptions

    @property
    def has_draft(self) -> bool:
        """Whether a draft model or MTP heads would be loaded."""
        return self.engine.speculates and bool(self.weights.draft or self.weights.has_heads)

    def without_drafts(self) -> "LoadRequest":
        return replace(self, engine=replace(self.engine, speculates=False))


@dataclass(frozen=True, slots=True)
class VocabularyRequest:
    """Asks for a worker that can tokenise. It borrows the loaded model's, if there is one."""

    name: str = field(compare=False)
    model: Model
    weights: Weights


WorkerRequest = LoadRequest | VocabularyRequest


@dataclass(eq=False, slots=True)
class LoadedModel:
    """A worker in the pool, with what its requests last said."""

    worker: WorkerClient
    model: Model
    keep_alive: float
    keep_alive_set_at: float = 0
    min_keep_alive: float = 0  # It overrides a shorter keep_alive until the next lease.
    placement: PlacementOptions | None = None  # It is None if there were no GPUs to choose from.
    needs: MemoryNeeds | None = None  # It is None if the model was too small to need measuring.
    gpus: tuple[str, ...] = ()  # Its weights may move to any of these.
    use_mmap: bool | None = None
    warnings: list[str] = field(default_factory=list)  # Every reply repeats the load's warnings.
    num_ctx: int = 0
    max_affordable_context: int = 0  # Memory allowed this many tokens when it was loaded.
    max_context_in_place: int = 0  # It allowed this many without moving weights to RAM.
    users: list[object] = field(default_factory=list)  # These are the tasks that hold leases.
    is_closed: bool = False  # It takes no new requests, as another model waits for its place.
    idle_since: float = field(default_factory=time.time)
    timer: asyncio.TimerHandle | None = None

    @property
    def expires_at(self) -> float:
        stay = max(self.keep_alive, self.min_keep_alive)
        return (time.time() if self.users else self.idle_since) + stay

    def renew(self, model: Model, keep_alive: float | None, asked_at: float) -> None:
        """A request that waited for its lease does not undo what a later one has said."""
        if asked_at >= self.keep_alive_set_at:
            self.model, self.min_keep_alive = model, 0
            if keep_alive is not None:
                self.keep_alive, self.keep_alive_set_at = keep_alive, asked_at

    def dismiss(self, *, for_good: bool = False) -> None:
        """Unload it when it is next idle. Unless `for_good`, a later keep_alive can undo that."""
        self.keep_alive = self.min_keep_alive = 0
        now = math.inf if for_good else time.monotonic()
        self.keep_alive_set_at = max(self.keep_alive_set_at, now)

    def is_misplaced_for(self, request: LoadRequest) -> bool:
        """A request that names no placement takes the model where it is."""
        asked = request.placement
        if not self.placement:
            return False
        if asked.main_gpu not in (None, self.placement.main_gpu or 0):
            return True
        if asked.layers is None or asked.layers == self.placement.layers:
            return False
        footprint = self.worker.footprint
        return min(asked.layers, footprint.layers) != footprint.layout.gpu_layers

    def move_warnings(self) -> list[str]:
        """A reply asks for these at its end, as its own prompt may have moved the weights."""
        footprint = self.worker.footprint
        if not footprint.has_moved or footprint.layout.is_all_on_gpus(footprint.layers):
            return []
        return [
            "A long context outgrew the GPU's memory, so weights moved to RAM. Until this model is "
            f"unloaded, it has {describe_layout(footprint)}."
        ]

    def warnings_for(self, request: LoadRequest) -> list[str]:
        if self.is_misplaced_for(request) or request.engine.use_mmap not in (None, self.use_mmap):
            late = "num_gpu, main_gpu and use_mmap take effect when the model is next loaded."
            return [*self.warnings, late]
        return self.warnings


def describe_layout(footprint: Footprint) -> str:
    layout = footprint.layout
    words = f"{layout.gpu_layers} of {footprint.layers} layers on the GPU"
    if not layout.ram_experts:
        return words
    where = "paged from its file" if layout.is_paged else "in RAM"
    return f"{words}, and {readable(layout.ram_expert_bytes)} of experts {where}"


class Lease:
    """Keeps a worker loaded until it is released. A second release does nothing."""

    def __init__(self, loaded: LoadedModel, on_release: Callable[[], None]) -> None:
        self.loaded_model = loaded
        self.worker = loaded.worker
        self._on_release: Callable[[], None] | None = on_release

    def release(self) -> None:
        on_release, self._on_release = self._on_release, None
        if on_release:
            on_release()

    def release_for_a_moment(self) -> None:
        """Release between the steps of one job, so that a keep_alive of 0 does not reload each."""
        if not math.isinf(self.loaded_model.keep_alive_set_at):
            self.loaded_model.min_keep_alive = _MOMENT_SECONDS
        self.release()


class LoadedModels:
    def __init__(self) -> None:
        self._by_weights: dict[Weights, LoadedModel] = {}
        self._leaving: set[asyncio.Task[None]] = set()  # These workers still hold memory.
        self._change = asyncio.Event()

    @property
    def alive(self) -> list[LoadedModel]:
        return [each for each in self._by_weights.values() if each.worker.child.is_alive]

    def get(self, weights: Weights) -> LoadedModel | None:
        loaded = self._by_weights.get(weights)
        return loaded if loaded and loaded.worker.child.is_alive else None

    def rope_variants_of(self, weights: Weights) -> list[LoadedModel]:
        """List the workers that have these weights, under whatever RoPE options."""
        own = weights.without_rope_overrides
        return [
            each for each in self.alive if each.worker.load.weights.without_rope_overrides == own
        ]

    def add(self, loaded: LoadedModel) -> None:
        self._by_weights[loaded.worker.load.weights] = loaded
        loaded.worker.child.life.add_done_callback(lambda _: self._forget(loaded))

    def hold(self, loaded: LoadedModel, on_release: Callable[[], None] = lambda: None) -> Lease:
        user = asyncio.current_task()
        loaded.users.append(user)

        def release() -> None:
            loaded.users.remove(user)
            on_release()
            self._expire_when_due(loaded)

        return Lease(loaded, release)

    def drop(self, loaded: LoadedModel, reason: str) -> None:
        worker = loaded.worker
        if worker.has_weights and worker.is_loaded:
            log.info("unloading %s: %s", worker.name, reason)
        self._leaving.add(worker.child.life)
        worker.child.life.add_done_callback(self._leaving.discard)
        worker.stop(reason)
        self._forget(loaded)

    def drop_idle(self, candidates: list[LoadedModel], name: str) -> bool:
        """Unload the longest idle, if any is idle. Models that were to stay for ever go last."""
        idle = [loaded for loaded in candidates if not loaded.users]
        if idle:
            first = min(idle, key=lambda each: (math.isinf(each.keep_alive), each.idle_since))
            self.drop(first, f"it made room for {name}")
        return bool(idle)

    async def vacate(self, candidates: list[LoadedModel], name: str) -> None:
        """Unload one of these. If all stay busy, one is closed and finishes its replies first."""
        closing_at = time.monotonic() + _GRACE_SECONDS
        try:
            while all(each.worker.child.is_alive for each in candidates):
                if self.drop_idle(candidates, name):
                    break
                still_open = [each for each in candidates if not each.is_closed]
                if still_open and time.monotonic() >= closing_at:
                    quietest = min(still_open, key=lambda each: len(each.users))
                    quietest.is_closed = True
                    closing_at += _GRACE_SECONDS
                    log.info(
                        "%s will make room for %s after its replies", quietest.worker.name, name
                    )
                    continue
                timeout = closing_at - time.monotonic() if still_open else None
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        await self.changed()
        finally:
            for loaded in candidates:
                loaded.is_closed = False
            self._notify_change()
        await self.settle()

    async def changed(self) -> None:
        """Wait until a model is idle, open again or gone."""
        await self._change.wait()

    async def settle(self) -> None:
        """Wait until the workers that are leaving have saved their prompts and freed memory."""
        while self._leaving:
            await asyncio.wait(self._leaving)

    def _expire_when_due(self, loaded: LoadedModel) -> None:
        if loaded.timer:
            loaded.timer.cancel()
        if loaded.users or not loaded.worker.child.is_alive:
            return
        self._notify_change()
        delay = loaded.expires_at - time.time()
        if delay <= 0:
            self.drop(loaded, "its keep_alive ran out")
        elif math.isfinite(delay):
            loop = asyncio.get_running_loop()
            loaded.timer = loop.call_later(delay, self._expire_when_due, loaded)

    def _forget(self, loaded: LoadedModel) -> None:
        if self._by_weights.get(loaded.worker.load.weights) is loaded:
            del self._by_weights[loaded.worker.load.weights]
        if loaded.timer:
            loaded.timer.cancel()
        self._notify_change()

    def _notify_change(self) -> None:
        self._change.set()
        self._change = asyncio.Event()
