"""The server's life: starting the service, the first pulls, and serving."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Coroutine

import uvloop

from puna.config import Address, Settings
from puna.errors import NotFoundError, PunaError
from puna.service import Service
from puna.store.names import ModelName

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2
_SAVING_SECONDS = 4  # With the default drain, this stays within the ten that Docker allows.


def serve(settings: Settings, listener: socket.socket, models_to_pull: list[str]) -> None:
    uvloop.run(_serve(settings, listener, models_to_pull))


async def _serve(settings: Settings, listener: socket.socket, models_to_pull: list[str]) -> None:
    service = await Service.start(settings)
    try:
        # The first worker and the sandbox have just been started, and make their imports meanwhile.
        from puna.api.http_server import HttpServer

        # The port is held meanwhile, so an early client waits and then finds its model.
        if not await _unless_terminated(_pull_all(service, models_to_pull)):
            return
        server = HttpServer(service, _SAVING_SECONDS)
        gc.freeze()  # Otherwise a full collection would walk every import between two tokens.
        # While one thread computes, another waits this long for the GIL after each system call.
        # At Python's default of 5 ms, listing fifty models beside busy streams takes seconds.
        sys.setswitchinterval(1e-4)
        address = Address(settings.address.host, listener.getsockname()[1])
        log.info("Puna is ready on %s, with the models in %s", address.url, settings.models)
        # uvicorn raises the signal again after its shutdown, which would read as a failure.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        await server.serve([listener])
    finally:
        await service.close(_SAVING_SECONDS)


async def _unless_terminated(work: Coroutine[None, None, None]) -> bool:
    """Return False if SIGTERM cut the work short. As PID 1, we would ignore an unhandled one."""
    loop, task = asyncio.get_running_loop(), asyncio.create_task(work)
    before = signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(task.cancel))
    try:
        await asyncio.wait([task])
    finally:
        signal.signal(signal.SIGTERM, before)
    if task.cancelled():
        return False
    task.result()
    return True


async def _pull_all(service: Service, required: list[str]) -> None:
    for name in required:
        await _pull_if_missing(service, name)
    for name in service.settings.pull:
        try:
            await _pull_if_missing(service, name)
        except (PunaError, OSError) as error:
            # If this were fatal, a container would restart for ever and serve none of its models.
            log.error("%s (PUNA_PULL) was not pulled, and Puna starts without it: %s", name, error)


async def _pull_if_missing(service: Service, name: str) -> None:
    with contextlib.suppress(NotFoundError):
        service.store.read(ModelName.parse(name))
        return
    status, shown_at = "", 0.0
    async for progress in service.puller.pull(name):
        if progress.status != status or time.monotonic() - shown_at > _PROGRESS_SECONDS:
            status, shown_at = progress.status, time.monotonic()
            part = f" {(progress.completed or 0) / progress.total:.0%}" if progress.total else ""
            log.info("%s: %s%s", name, status, part)
