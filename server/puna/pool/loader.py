"""Loads models one at a time, in the order asked for. It tries fewer layers if a GPU fails, and
backs off from a model that keeps crashing.
"""

import asyncio
import logging
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from puna.config import Settings
from puna.errors import BadRequestError, BusyError, NotFoundError, PunaError, WorkerDiedError
from puna.messages.sizes import readable
from puna.messages.worker import Load, Weights
from puna.metrics import count_exit, count_load
from puna.pool.estimate import LayerPlan, PlacementOptions, after_failure
from puna.pool.loaded_models import Lease, LoadedModel, LoadedModels, LoadRequest
from puna.pool.memory import Memory
from puna.pool.placement import NoRoomError, PlacementResult, Placer
from puna.pool.processes import Process, Processes, StalledError
from puna.pool.worker_client import WorkerClient

log = logging.getLogger(__name__)

_CRASH_LIMIT = 3
_FIRST_PAUSE_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 300
_REMEMBERED_SECONDS = 900

_MODELS_PER_GPU = 3
_MOST_VOCABULARIES = 2
_VOCABULARY_KEEP_ALIVE_SECONDS = 300
_OUT_OF_MEMORY = re.compile(r"out ?of ?(device ?)?memory", re.IGNORECASE)
_ABANDONED = "its load has failed, or is no longer wanted"
_NOT_OF_THE_GPU = (BadRequestError, BusyError, NoRoomError, StalledError)


@dataclass(slots=True)
class _Streak:
    load_request: LoadRequest
    count: int = 0
    cause: str = ""  # of the last
    last_at: float = 0
    pause: int = 0


class CrashBackoff:
    """Crashes count against a model as it is defined now, and against the options of its load.

    So a mended model starts afresh, and a ruinous adapter or num_gpu shuts nobody else out.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._streaks: list[_Streak] = []

    def note(self, load_request: LoadRequest, cause: str) -> None:
        now = self._clock()
        self._streaks = [each for each in self._streaks if now - each.last_at < _REMEMBERED_SECONDS]
        if not (streak := self._streak_of(load_request)):
            self._streaks.append(streak := _Streak(load_request))
        streak.count, streak.cause, streak.last_at = streak.count + 1, cause, now
        if streak.count >= _CRASH_LIMIT:
            streak.pause = min(2 * streak.pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            message = "%s has crashed %d times in a row, and rests for %d s"
            log.warning(message, load_request.name, streak.count, streak.pause)

    def forget(self, weights: Weights) -> None:
        own = weights.without_rope_overrides
        self._streaks = [
            each
            for each in self._streaks
            if each.load_request.weights.without_rope_overrides != own
        ]

    def raise_if_backing_off(self, load_request: LoadRequest) -> None:
        streak = self._streak_of(load_request)
        if streak and (left := math.ceil(streak.last_at + streak.pause - self._clock())) > 0:
            raise BusyError(
                f"{load_request.name} has crashed {streak.count} times in a row, and is not loaded "
                f"again for {left} s. The last time, {streak.cause}",
                retry_after=left,
            )

    def _streak_of(self, load_request: LoadRequest) -> _Streak | None:
        return next(
            (each for each in self._streaks if each.load_request.loads_as(load_request)), None
        )


@dataclass(slots=True)
class _Attempt:
    placement: PlacementOptions
    faults: list[str] = field(default_factory=list)  # of those before it
    has_gpus: bool = False
    place: PlacementResult | None = None


class Loader:
    def __init__(
        self,
        settings: Settings,
        models: LoadedModels,
        vocabularies: LoadedModels,
        processes: Processes,
    ) -> None:
        self._models = models
        self._vocabularies = vocabularies
        self._processes = processes
        self.crashes: CrashBackoff = CrashBackoff()
        self._limit = settings.max_loaded_models
        self._keep_alive = settings.keep_alive
        self._memory = Memory(models, int(settings.gpu_overhead))
        self._placer = Placer(models, self._memory, processes)
        self._turn, self._vocabulary_turn = asyncio.Lock(), asyncio.Lock()  # which are fair
        self._overran: dict[Weights, LayerPlan] = {}  # of workers whose GPU ran out in a reply

    async def load(self, load_request: LoadRequest) -> Lease:
        self.crashes.raise_if_backing_off(load_request)
        try:
            return await (self._load_in_turn if load_request.engine else self._load_vocabulary)(
                load_request
            )
        except PunaError as error:
            if not load_request.weights.path.exists():
                raise NotFoundError(
                    f"{load_request.name} could not be loaded: it was deleted or replaced meanwhile"
                ) from None
            if isinstance(error, WorkerDiedError):
                self._count_crash(load_request, str(error))
            raise type(error)(f"{load_request.name} could not be loaded: {error}") from None

    async def load_model(self, load_request: LoadRequest) -> Lease:
        """Find it a place and start its worker, which is the step that a cluster does otherwise."""
        attempt = _Attempt(load_request.placement)
        if plan := self._overran.pop(load_request.weights, None):
            fault = "it ran out of memory in an earlier reply"
            attempt = _Attempt(after_failure(load_request.placement, plan, 1), [fault])
        return await self._load_with_retries(load_request, attempt)

    def _new_resident(self, worker: WorkerClient, load_request: LoadRequest) -> LoadedModel:
        keep_alive = (
            self._keep_alive if load_request.keep_alive is None else load_request.keep_alive
        )
        return LoadedModel(worker, load_request.model, keep_alive)

    async def _load_vocabulary(self, load_request: LoadRequest) -> Lease:
        models = self._vocabularies
        async with self._vocabulary_turn:
            while len(models.loaded_models) >= _MOST_VOCABULARIES:
                await models.vacate(models.loaded_models, load_request.name)
            child = (await self._processes.take()).child
            worker = WorkerClient(
                child, Load(load_request.name, load_request.weights, None), self._memory.grant
            )
            try:
                await self._processes.watch(child, worker.wait_until_loaded())
            except BaseException:
                child.stop(_ABANDONED)
                raise
            models.add(
                loaded_model := LoadedModel(
                    worker, load_request.model, _VOCABULARY_KEEP_ALIVE_SECONDS
                )
            )
            return models.hold(loaded_model)

    async def _load_in_turn(self, load_request: LoadRequest) -> Lease:
        async with self._turn:
            started = time.monotonic()
            for other in self._models.rope_variants_of(load_request.weights):
                if other.worker.name == load_request.name and not other.users:
                    self._models.drop(other, "a request asked for other RoPE options")
            lease = await self.load_model(load_request)
            _report(lease.loaded_model, time.monotonic() - started)
            return lease

    async def _load_with_retries(self, load_request: LoadRequest, attempt: _Attempt) -> Lease:
        while True:
            try:
                return await self._try(load_request, attempt)
            except PunaError as error:
                has_used_gpus = attempt.place.plan.split if attempt.place else attempt.has_gpus
                if isinstance(error, _NOT_OF_THE_GPU) or not has_used_gpus:
                    if attempt.faults:
                        raise type(error)(
                            f"{error} (a GPU had failed: {attempt.faults[0]})"
                        ) from None
                    raise
                log.warning(
                    "%s failed on the GPU, and gets fewer layers: %s", load_request.name, error
                )
                faults = [*attempt.faults, str(error)]
                plan = attempt.place.plan if attempt.place else LayerPlan()
                attempt = _Attempt(after_failure(attempt.placement, plan, len(faults)), faults)

    async def _try(self, load_request: LoadRequest, attempt: _Attempt) -> Lease:
        await self._models.settle()  # a worker that is leaving may be saving this model's prompts
        process = await self._processes.take(use_gpus=attempt.placement.most_layers != 0)
        gpus, fault = process.devices.gpus, process.devices.fault
        attempt.has_gpus = bool(gpus) and attempt.placement.layers != 0
        try:
            limit = self._limit or _MODELS_PER_GPU * max(1, len(gpus))
            place = await self._placer.place(load_request, attempt.placement, process, limit)
            attempt.place = place
            if attempt.has_gpus and len(place.plan.split) < len(gpus):
                # Measuring left a context on each GPU, which only an exit frees.
                process.child.stop("it has measured the GPUs")
                await asyncio.shield(process.child.life)
                process = await self._processes.take(use_gpus=bool(place.plan.split))
            lease = await self._start(load_request, place.plan, process)
        except BaseException:
            process.child.stop(_ABANDONED)
            await asyncio.shield(process.child.life)
            raise
        loaded_model = lease.loaded_model
        loaded_model.placement = load_request.placement if gpus or attempt.faults else None
        loaded_model.layers = place.layers
        loaded_model.warnings = [*place.warnings, *loaded_model.worker.loaded.warnings]
        if attempt.faults:
            layers = place.plan.gpu_layers
            where = f"has {layers} of {place.layers} layers on it" if layers else "runs on the CPU"
            loaded_model.warnings.append(
                f"The GPU failed, so this model {where}: {attempt.faults[0]}"
            )
        elif fault and not gpus and load_request.placement.layers != 0:
            loaded_model.warnings.append(
                f"The GPU failed to start, so this model runs on the CPU: {fault}"
            )
        return lease

    async def _start(self, load_request: LoadRequest, plan: LayerPlan, process: Process) -> Lease:
        assert load_request.engine
        log.info("loading %s, with %d threads", load_request.name, load_request.engine.threads)
        load = Load(
            load_request.name, load_request.weights, replace(load_request.engine, split=plan.split)
        )
        worker = WorkerClient(process.child, load, self._memory.grant)
        loaded_model = self._new_resident(worker, load_request)
        self._models.add(loaded_model)
        lease = self._models.hold(loaded_model)
        self._memory.promised_ram = plan.ram
        try:
            await self._processes.watch(process.child, worker.wait_until_loaded())
        finally:
            self._memory.promised_ram = 0
        affordable = await self._memory.affordable_cells(worker)
        loaded_model.max_affordable_context = max(worker.footprint.cells, affordable)
        self._memory.share_out_snapshots()
        worker.child.life.add_done_callback(
            lambda _: self._after_exit(load_request, loaded_model, plan)
        )
        return lease

    def _after_exit(
        self, load_request: LoadRequest, loaded_model: LoadedModel, plan: LayerPlan
    ) -> None:
        worker = loaded_model.worker
        if worker.has_finished_a_request:
            self.crashes.forget(worker.load.weights)
        if not worker.is_stopped:
            # Of the names that share the worker, the last to be asked for is the likeliest cause.
            self._count_crash(replace(load_request, model=loaded_model.model), worker.child.death)
        if plan.split and _OUT_OF_MEMORY.search(worker.child.death):
            self._overran[worker.load.weights] = plan
        self._memory.share_out_snapshots()

    def _count_crash(self, load_request: LoadRequest, cause: str) -> None:
        if not self._processes.is_closed:
            count_exit(load_request.name, was_planned=False)
            self.crashes.note(load_request, cause)


def _report(loaded_model: LoadedModel, seconds: float) -> None:
    worker, footprint = loaded_model.worker, loaded_model.worker.footprint
    parts = [f"{readable(share.size)} on {share.name}" for share in footprint.gpus]
    if in_ram := footprint.total_bytes - footprint.gpu_bytes:
        parts.append(f"{readable(in_ram)} on the CPU")
    where = ", ".join(parts)
    count_load(worker.name, seconds)
    log.info("loaded %s in %.2f s, %s: %s", worker.name, seconds, worker.child.place, where)
    for warning in loaded_model.warnings:
        log.warning("%s: %s", worker.name, warning)
