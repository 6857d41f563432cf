"""Worker processes before they have a model. A spare is kept, as imports are half of a load."""

import asyncio
import logging
import math
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from puna.config import Settings
from puna.errors import BusyError, PunaError, WorkerDiedError
from puna.ipc.child import Child
from puna.ipc.watchdog import watch_for_hangs
from puna.messages.worker import Devices, Ping
from puna.pool.hardware import describe_hardware, device_listing, is_cpu_only
from puna.util import machine

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_STALL_CHECKS = 4
# A linked backend starts with the process, before it can be told to leave the GPUs alone.
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "GGML_METAL_DEVICES": "0"}


class StalledError(PunaError):
    pass


@dataclass(frozen=True, slots=True)
class Process:
    child: Child
    devices: Devices


class Processes:
    def __init__(self, settings: Settings) -> None:
        self._timeout = settings.load_timeout or math.inf
        self._hang_timeout = settings.hang_timeout
        self._listing = device_listing(settings)
        self._is_cpu_only = is_cpu_only(settings)
        self._settings = settings
        self._children: set[Child] = set()
        self.is_closed = False
        self._spare: Child | None = self._start(use_gpus=True)
        self._report = asyncio.create_task(self._report_devices(self._spare))

    async def take(self, *, use_gpus: bool = True, leaves_spare: bool = False) -> Process:
        """Return the spare process, or else a new one. The caller must stop it."""
        if not use_gpus:
            return await self._greet(self._start(use_gpus=False), use_gpus=False)
        if (spare := self._spare) and spare.is_alive and not leaves_spare:
            self._spare = None
            with suppress(WorkerDiedError):  # It may have been killed a moment ago.
                return await self._greet(spare, use_gpus=True)
        try:
            return await self._greet(self._start(use_gpus=True), use_gpus=True)
        except WorkerDiedError as error:
            return replace(await self.take(use_gpus=False), devices=Devices((), str(error)))

    def start_spare(self) -> None:
        if not (self.is_closed or (self._spare and self._spare.is_alive)):
            self._spare = self._start(use_gpus=True)
            self._spare.tell(self._listing)

    async def watch(self, child: Child, work: Coroutine[Any, Any, Result]) -> Result:
        """Wait for a part of a load, for as long as the child makes progress with it."""
        task = asyncio.create_task(work)
        interval = self._timeout / _STALL_CHECKS if math.isfinite(self._timeout) else None
        progress, idle_checks = None, 0
        try:
            while not (await asyncio.wait([task], timeout=interval))[0]:
                before, progress = progress, machine.progress_of(child.pid)
                idle_checks = idle_checks + 1 if progress == before else 0
                if idle_checks == _STALL_CHECKS:
                    reason = f"it made no progress in {self._timeout:g} s (OLLAMA_LOAD_TIMEOUT)"
                    child.stop(reason)
                    raise StalledError(reason)
            return task.result()
        finally:
            task.cancel()

    def close(self) -> None:
        """Stop the processes that have not been stopped yet."""
        self.is_closed = True
        for child in self._children:
            if child.is_alive:
                child.stop("the server is shutting down")

    async def ended(self, seconds: float) -> None:
        """Wait until all have gone. Those that are still saving after this time are killed."""
        if self._children:
            await asyncio.wait([child.life for child in self._children], timeout=seconds)
        for child in self._children:
            if child.is_retired and not child.life.done():
                log.warning("%s had no time left to save all its prompts", child.label)
                child.stop("the server is shutting down")
        await asyncio.gather(self._report, *(child.life for child in self._children))

    def _start(self, *, use_gpus: bool) -> Child:
        if self.is_closed:
            raise BusyError("the server is shutting down")
        hidden = None if use_gpus and not self._is_cpu_only else _NO_GPUS
        child = Child("puna.worker.main", "a new worker", hidden)
        # This holds until the child is loaded, as a load has its own timeout.
        child.timeout_factor = math.inf
        watch_for_hangs(child, Ping(), self._hang_timeout)
        self._children.add(child)
        child.life.add_done_callback(lambda _: self._children.discard(child))
        return child

    async def _greet(self, child: Child, *, use_gpus: bool) -> Process:
        listing = self._listing if use_gpus else replace(self._listing, library="cpu")
        try:
            devices = await self.watch(child, child.call(listing))
        except BaseException:
            child.stop("it is not needed")
            raise
        return Process(child, devices if use_gpus and not self._is_cpu_only else Devices(()))

    async def _report_devices(self, child: Child) -> None:
        with suppress(PunaError):  # The child's death is in the log already.
            devices: Devices = await child.call(self._listing)
            for level, line in describe_hardware(devices, self._settings):
                log.log(level, "%s", line)
