"""Loads models one at a time, in the order asked for, and with fewer layers if a GPU fails."""

import asyncio
import logging
import re
import time
from dataclasses import dataclass, field, replace
from typing import Generic

from puna.config import Settings
from puna.errors import BadRequestError, BusyError, NotFoundError, PunaError, WorkerDiedError
from puna.fit.layers import Plan, Wish, after_failure
from puna.metrics import count_exit, count_load
from puna.pool.crashes import Crashes
from puna.pool.memory import Memory
from puna.pool.placing import NoRoomError, Place, Placer
from puna.pool.processes import Process, Processes, StalledError
from puna.pool.residents import Booking, Lease, Model, Resident
from puna.pool.roster import Roster
from puna.sizes import readable
from puna.worker.handle import Worker
from puna.worker.messages import Load, Weights

log = logging.getLogger(__name__)

_MODELS_PER_GPU = 3
_MOST_VOCABULARIES = 2
_VOCABULARY_KEEP_ALIVE_SECONDS = 300
_OUT_OF_MEMORY = re.compile(r"out ?of ?(device ?)?memory", re.IGNORECASE)
_ABANDONED = "its load has failed, or is no longer wanted"
_NOT_OF_THE_GPU = (BadRequestError, BusyError, NoRoomError, StalledError)


@dataclass(slots=True)
class _Attempt:
    wish: Wish
    faults: list[str] = field(default_factory=list)  # of those before it
    has_gpus: bool = False
    place: Place | None = None


class Loader(Generic[Model]):
    def __init__(
        self,
        settings: Settings,
        models: Roster[Model],
        vocabularies: Roster[Model],
        processes: Processes,
    ) -> None:
        self._models = models
        self._vocabularies = vocabularies
        self._processes = processes
        self.crashes: Crashes[Model] = Crashes()
        self._limit = settings.max_loaded_models
        self._keep_alive = settings.keep_alive
        self._memory = Memory(models, int(settings.gpu_overhead))
        self._placer = Placer(models, self._memory, processes)
        self._turn, self._vocabulary_turn = asyncio.Lock(), asyncio.Lock()  # which are fair
        self._overran: dict[Weights, Plan] = {}  # of workers whose GPU ran out in a reply

    async def load(self, booking: Booking[Model]) -> Lease[Model]:
        self.crashes.require_rested(booking)
        try:
            return await (self._load_in_turn if booking.engine else self._load_vocabulary)(booking)
        except PunaError as error:
            if not booking.weights.path.exists():
                raise NotFoundError(
                    f"{booking.name} could not be loaded: it was deleted or replaced meanwhile"
                ) from None
            if isinstance(error, WorkerDiedError):
                self._count_crash(booking, str(error))
            raise type(error)(f"{booking.name} could not be loaded: {error}") from None

    async def load_model(self, booking: Booking[Model]) -> Lease[Model]:
        """Find it a place and start its worker, which is the step that a cluster does otherwise."""
        attempt = _Attempt(booking.wish)
        if plan := self._overran.pop(booking.weights, None):
            fault = "it ran out of memory in an earlier reply"
            attempt = _Attempt(after_failure(booking.wish, plan, 1), [fault])
        return await self._load_with_retries(booking, attempt)

    def _new_resident(self, worker: Worker, booking: Booking[Model]) -> Resident[Model]:
        keep_alive = self._keep_alive if booking.keep_alive is None else booking.keep_alive
        return Resident(worker, booking.model, keep_alive)

    async def _load_vocabulary(self, booking: Booking[Model]) -> Lease[Model]:
        roster = self._vocabularies
        async with self._vocabulary_turn:
            while len(roster.residents) >= _MOST_VOCABULARIES:
                await roster.vacate(roster.residents, booking.name)
            child = (await self._processes.take()).child
            worker = Worker(child, Load(booking.name, booking.weights, None), self._memory.grant)
            try:
                await self._processes.watch(child, worker.wait_until_loaded())
            except BaseException:
                child.stop(_ABANDONED)
                raise
            roster.add(resident := Resident(worker, booking.model, _VOCABULARY_KEEP_ALIVE_SECONDS))
            return roster.hold(resident)

    async def _load_in_turn(self, booking: Booking[Model]) -> Lease[Model]:
        async with self._turn:
            started = time.monotonic()
            for other in self._models.stretches_of(booking.weights):
                if other.worker.name == booking.name and not other.users:
                    self._models.drop(other, "a request asked for other RoPE options")
            lease = await self.load_model(booking)
            _report(lease.resident, time.monotonic() - started)
            return lease

    async def _load_with_retries(self, booking: Booking[Model], attempt: _Attempt) -> Lease[Model]:
        while True:
            try:
                return await self._try(booking, attempt)
            except PunaError as error:
                has_used_gpus = attempt.place.plan.split if attempt.place else attempt.has_gpus
                if isinstance(error, _NOT_OF_THE_GPU) or not has_used_gpus:
                    if attempt.faults:
                        raise type(error)(
                            f"{error} (a GPU had failed: {attempt.faults[0]})"
                        ) from None
                    raise
                log.warning("%s failed on the GPU, and gets fewer layers: %s", booking.name, error)
                faults = [*attempt.faults, str(error)]
                plan = attempt.place.plan if attempt.place else Plan()
                attempt = _Attempt(after_failure(attempt.wish, plan, len(faults)), faults)

    async def _try(self, booking: Booking[Model], attempt: _Attempt) -> Lease[Model]:
        await self._models.settle()  # a worker that is leaving may be saving this model's prompts
        process = await self._processes.take(use_gpus=attempt.wish.most_layers != 0)
        gpus, fault = process.devices.gpus, process.devices.fault
        attempt.has_gpus = bool(gpus) and attempt.wish.layers != 0
        try:
            limit = self._limit or _MODELS_PER_GPU * max(1, len(gpus))
            place = await self._placer.place(booking, attempt.wish, process, limit)
            attempt.place = place
            if attempt.has_gpus and len(place.plan.split) < len(gpus):
                # Measuring left a context on each GPU, which only an exit frees.
                process.child.stop("it has measured the GPUs")
                await asyncio.shield(process.child.life)
                process = await self._processes.take(use_gpus=bool(place.plan.split))
            lease = await self._start(booking, place.plan, process)
        except BaseException:
            process.child.stop(_ABANDONED)
            await asyncio.shield(process.child.life)
            raise
        resident = lease.resident
        resident.wish = booking.wish if gpus or attempt.faults else None
        resident.layers = place.layers
        resident.warnings = [*place.warnings, *resident.worker.loaded.warnings]
        if attempt.faults:
            layers = place.plan.gpu_layers
            where = f"has {layers} of {place.layers} layers on it" if layers else "runs on the CPU"
            resident.warnings.append(f"The GPU failed, so this model {where}: {attempt.faults[0]}")
        elif fault and not gpus and booking.wish.layers != 0:
            resident.warnings.append(
                f"The GPU failed to start, so this model runs on the CPU: {fault}"
            )
        return lease

    async def _start(self, booking: Booking[Model], plan: Plan, process: Process) -> Lease[Model]:
        assert booking.engine
        log.info("loading %s, with %d threads", booking.name, booking.engine.threads)
        load = Load(booking.name, booking.weights, replace(booking.engine, split=plan.split))
        worker = Worker(process.child, load, self._memory.grant)
        resident = self._new_resident(worker, booking)
        self._models.add(resident)
        lease = self._models.hold(resident)
        self._memory.promised_ram = plan.ram
        try:
            await self._processes.watch(process.child, worker.wait_until_loaded())
        finally:
            self._memory.promised_ram = 0
        affordable = await self._memory.affordable_cells(worker)
        resident.roomiest_context = max(worker.footprint.cells, affordable)
        self._memory.share_out_snapshots()
        worker.child.life.add_done_callback(lambda _: self._after_exit(booking, resident, plan))
        return lease

    def _after_exit(self, booking: Booking[Model], resident: Resident[Model], plan: Plan) -> None:
        worker = resident.worker
        if worker.has_served:
            self.crashes.forget(worker.load.weights)
        if not worker.is_stopped:
            # Of the names that share the worker, the last to be asked for is the likeliest cause.
            self._count_crash(replace(booking, model=resident.model), worker.child.death)
        if plan.split and _OUT_OF_MEMORY.search(worker.child.death):
            self._overran[worker.load.weights] = plan
        self._memory.share_out_snapshots()

    def _count_crash(self, booking: Booking[Model], cause: str) -> None:
        if not self._processes.is_closed:
            count_exit(booking.name, was_planned=False)
            self.crashes.note(booking, cause)


def _report(resident: Resident[Model], seconds: float) -> None:
    worker, footprint = resident.worker, resident.worker.footprint
    parts = [f"{readable(share.size)} on {share.name}" for share in footprint.gpus]
    if in_ram := footprint.total_bytes - footprint.gpu_bytes:
        parts.append(f"{readable(in_ram)} on the CPU")
    where = ", ".join(parts)
    count_load(worker.name, seconds)
    log.info("loaded %s in %.2f s, %s: %s", worker.name, seconds, worker.child.place, where)
    for warning in resident.warnings:
        log.warning("%s: %s", worker.name, warning)
