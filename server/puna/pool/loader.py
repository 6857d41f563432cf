"""Loads models one at a time, in the order asked for, and tries fewer layers if a GPU fails."""

import asyncio
import logging
import re
import time
from dataclasses import dataclass, field, replace

from puna.config import Settings
from puna.errors import BadRequestError, BusyError, NotFoundError, PunaError, WorkerDiedError
from puna.gguf.splits import is_complete
from puna.messages.sizes import readable
from puna.messages.worker import LoadModel, LoadVocabulary, Weights
from puna.metrics import count_exit, count_load
from puna.pool.crash_backoff import CrashBackoff
from puna.pool.forecast import Forecast
from puna.pool.loaded_models import (
    Lease,
    LoadedModel,
    LoadedModels,
    LoadRequest,
    VocabularyRequest,
    WorkerRequest,
    describe_layout,
)
from puna.pool.memory import Memory
from puna.pool.placement import NoRoomError, PlacementResult, Placer
from puna.pool.planner import PlacementOptions, Plan, after_failure
from puna.pool.processes import Process, Processes, StalledError
from puna.pool.worker_client import WorkerClient

log = logging.getLogger(__name__)

_MODELS_PER_GPU = 3
_MAX_VOCABULARIES = 2
_CRASHES_WITH_DRAFT = 2  # The next load then finds out whether the draft is to blame.
_VOCABULARY_KEEP_ALIVE_SECONDS = 300
_OUT_OF_MEMORY = re.compile(r"out ?of ?(device ?)?memory", re.IGNORECASE)
DRAFT_FAILED = "This model failed with its draft, so it runs without: {}"
_ABANDONED = "its load has failed, or is no longer wanted"
_NOT_GPU_ERRORS = (BadRequestError, BusyError, NoRoomError, StalledError)


@dataclass(slots=True)
class _Attempt:
    placement: PlacementOptions
    errors: list[str] = field(default_factory=list)  # These are the errors of the earlier attempts.
    draft_error: str = ""  # If it is set, the model is loaded without its draft.
    has_gpus: bool = False
    result: PlacementResult | None = None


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
        self.crashes = CrashBackoff()
        self._limit = settings.max_loaded_models
        self._keep_alive = settings.keep_alive
        self._memory = Memory(models, int(settings.gpu_overhead))
        self._placer = Placer(models, self._memory, processes)
        # These locks are fair, which keeps the loads in order.
        self._model_lock, self._vocabulary_lock = asyncio.Lock(), asyncio.Lock()
        self._forecast_lock = asyncio.Lock()
        self._oom_plans: dict[Weights, Plan] = {}  # With these, a GPU ran out in a reply.

    async def load(self, request: WorkerRequest) -> Lease:
        self.crashes.raise_if_backing_off(request)
        try:
            if isinstance(request, VocabularyRequest):
                return await self._load_vocabulary(request)
            return await self._load_in_order(request)
        except PunaError as error:
            if not is_complete(request.weights.path):
                raise NotFoundError(
                    f"{request.name} could not be loaded: it was deleted or replaced meanwhile"
                ) from None
            if isinstance(error, WorkerDiedError):
                self._count_crash(request, str(error))
            raise type(error)(f"{request.name} could not be loaded: {error}") from None

    async def load_model(self, request: LoadRequest) -> Lease:
        """Find the model a place and start its worker. A cluster overrides this step."""
        attempt = _Attempt(request.placement)
        if plan := self._oom_plans.pop(request.weights, None):
            error = "it ran out of memory in an earlier reply"
            attempt = _Attempt(after_failure(request.placement, plan, 1), [error])
        if request.has_draft:
            attempt.draft_error = self.crashes.last_cause(request, after=_CRASHES_WITH_DRAFT)
        return await self._load_with_retries(request, attempt)

    def is_sure_to_hold(self, request: LoadRequest, cells: int) -> bool:
        return self._placer.fits_easily(request, cells)

    async def forecast(self, request: LoadRequest) -> Forecast | None:
        async with self._forecast_lock:
            # The spare process is left for a real load, which someone is waiting for.
            process = await self._processes.take(leaves_spare=True)
            # A load that is under way would be counted in part, and would see our GPU context.
            try:
                async with self._model_lock:
                    try:
                        return await self._placer.forecast(request, process)
                    finally:
                        process.child.stop("it has measured a model")
                        await asyncio.shield(process.child.life)
            finally:
                process.child.stop(_ABANDONED)

    def _new_loaded_model(self, worker: WorkerClient, request: LoadRequest) -> LoadedModel:
        keep_alive = self._keep_alive if request.keep_alive is None else request.keep_alive
        return LoadedModel(worker, request.model, keep_alive, use_mmap=request.engine.use_mmap)

    async def _load_vocabulary(self, request: VocabularyRequest) -> Lease:
        models = self._vocabularies
        async with self._vocabulary_lock:
            while len(models.alive) >= _MAX_VOCABULARIES:
                await models.vacate(models.alive, request.name)
            child = (await self._processes.take()).child
            worker = WorkerClient(
                child, LoadVocabulary(request.name, request.weights), self._memory.grant
            )
            try:
                await self._processes.watch(child, worker.wait_until_loaded())
            except BaseException:
                child.stop(_ABANDONED)
                raise
            loaded = LoadedModel(worker, request.model, _VOCABULARY_KEEP_ALIVE_SECONDS)
            models.add(loaded)
            return models.hold(loaded)

    async def _load_in_order(self, request: LoadRequest) -> Lease:
        async with self._model_lock:
            started = time.monotonic()
            for other in self._models.rope_variants_of(request.weights):
                if other.worker.name == request.name and not other.users:
                    self._models.drop(other, "a request asked for other RoPE options")
            lease = await self.load_model(request)
            _log_load(lease.loaded_model, time.monotonic() - started)
            return lease

    async def _load_with_retries(self, request: LoadRequest, attempt: _Attempt) -> Lease:
        while True:
            try:
                return await self._attempt_load(request, attempt)
            except PunaError as error:
                has_used_gpus = (
                    attempt.result.plan.layout.split if attempt.result else attempt.has_gpus
                )
                is_gpu_error = has_used_gpus and not isinstance(error, _NOT_GPU_ERRORS)
                has_draft = request.has_draft and not attempt.draft_error
                has_draft &= not attempt.result or attempt.result.speculates
                if has_draft and (is_gpu_error or isinstance(error, WorkerDiedError)):
                    attempt = _Attempt(attempt.placement, attempt.errors, str(error))
                    continue
                if not is_gpu_error:
                    if attempt.errors:
                        raise type(error)(
                            f"{error} (a GPU had failed: {attempt.errors[0]})"
                        ) from None
                    raise
                log.warning("%s failed on the GPU, and gets fewer layers: %s", request.name, error)
                errors = [*attempt.errors, str(error)]
                plan = attempt.result.plan if attempt.result else Plan()
                placement = after_failure(attempt.placement, plan, len(errors))
                attempt = _Attempt(placement, errors, attempt.draft_error)

    async def _attempt_load(self, request: LoadRequest, attempt: _Attempt) -> Lease:
        await self._models.settle()  # A worker that is leaving may be saving this model's prompts.
        process = await self._processes.take(use_gpus=attempt.placement.max_gpu_weights != 0)
        gpus, start_error = process.devices.gpus, process.devices.fault
        attempt.has_gpus = bool(gpus) and attempt.placement.layers != 0
        try:
            limit = self._limit or _MODELS_PER_GPU * max(1, len(gpus))
            placed = request.without_drafts() if attempt.draft_error else request
            result = await self._placer.place(placed, attempt.placement, process, limit)
            attempt.result = result
            if attempt.has_gpus and len(result.plan.layout.split) < len(gpus):
                # Measuring left a context on each GPU, which only an exit frees.
                process.child.stop("it has measured the GPUs")
                await asyncio.shield(process.child.life)
                process = await self._processes.take(use_gpus=bool(result.plan.layout.split))
            lease = await self._start(request, result, process)
            loaded = lease.loaded_model
            loaded.placement = request.placement if gpus or attempt.errors else None
            loaded.needs, loaded.gpus = result.needs, tuple(gpu.name for gpu in gpus)
            await self._memory.limit_context(loaded)
        except BaseException:
            process.child.stop(_ABANDONED)
            await asyncio.shield(process.child.life)
            raise
        loaded.warnings = [*result.warnings, *loaded.worker.loaded.warnings]
        if attempt.draft_error:
            loaded.warnings.append(DRAFT_FAILED.format(attempt.draft_error))
        if attempt.errors:
            footprint = loaded.worker.footprint
            where = f"has {describe_layout(footprint)}" if footprint.gpus else "runs on the CPU"
            loaded.warnings.append(f"The GPU failed, so this model {where}: {attempt.errors[0]}")
        elif start_error and not gpus and request.placement.layers != 0:
            loaded.warnings.append(
                f"The GPU failed to start, so this model runs on the CPU: {start_error}"
            )
        return lease

    async def _start(
        self, request: LoadRequest, result: PlacementResult, process: Process
    ) -> Lease:
        plan = result.plan
        log.info("loading %s, with %d threads", request.name, request.engine.threads)
        setup = replace(request.engine, layout=plan.layout, speculates=result.speculates)
        if setup.runner.has_slots:
            setup = replace(setup, batch_size=max(setup.batch_size, plan.batch_size))
        load = LoadModel(request.name, request.weights, setup)
        worker = WorkerClient(process.child, load, self._memory.grant)
        loaded = self._new_loaded_model(worker, request)
        self._models.add(loaded)
        lease = self._models.hold(loaded)
        self._memory.promised_ram = plan.ram
        try:
            await self._processes.watch(process.child, worker.wait_until_loaded())
        finally:
            self._memory.promised_ram = 0
        self._memory.share_out_snapshots()
        worker.child.life.add_done_callback(lambda _: self._after_exit(request, loaded, plan))
        return lease

    def _after_exit(self, request: LoadRequest, loaded: LoadedModel, plan: Plan) -> None:
        worker = loaded.worker
        if worker.has_finished_a_request:
            self.crashes.forget(worker.load.weights)
        if not worker.was_stopped:
            # Of the names that share the worker, the last to be asked for is the likeliest cause.
            self._count_crash(replace(request, model=loaded.model), worker.child.death)
        if plan.layout.split and _OUT_OF_MEMORY.search(worker.child.death):
            self._oom_plans[worker.load.weights] = plan
        self._memory.share_out_snapshots()

    def _count_crash(self, request: WorkerRequest, cause: str) -> None:
        if not self._processes.is_closed:
            count_exit(request.name, was_planned=False)
            self.crashes.record(request, cause)


def _log_load(loaded: LoadedModel, seconds: float) -> None:
    worker, footprint = loaded.worker, loaded.worker.footprint
    parts = [f"{readable(share.size)} on {share.name}" for share in footprint.gpus]
    if in_ram := footprint.total_bytes - footprint.gpu_bytes:
        parts.append(f"{readable(in_ram)} on the CPU")
    where = ", ".join(parts)
    count_load(worker.name, seconds)
    log.info("loaded %s in %.2f s, %s: %s", worker.name, seconds, worker.child.place, where)
    for warning in loaded.warnings:
        log.warning("%s: %s", worker.name, warning)
