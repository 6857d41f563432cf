"""The HTTP server's life: the first pulls, serving, and the shutdown."""

import asyncio
import contextlib
import gc
import logging
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Coroutine

import uvicorn
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from puna.api.app import create_app
from puna.api.http.access_log import AccessLog, RequestLog
from puna.api.http.protocol import HttpProtocol
from puna.api.http.responses import OpenReplies, error_response
from puna.config import Address, Settings
from puna.errors import BusyError, NotFoundError, PunaError
from puna.service import Service
from puna.store.names import ModelName

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2
_SAVING_SECONDS = 4  # With the default drain, this stays within the ten that Docker allows.
_ERROR_LINE_SECONDS = 0.5  # Replies that were cut short get this long to send their error lines.


def serve(settings: Settings, listener: socket.socket, models_to_pull: list[str]) -> None:
    uvloop.run(_serve(settings, listener, models_to_pull))


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        self._replies = OpenReplies()
        app = _answering_if_cancelled(create_app(service, self._replies))
        super().__init__(
            uvicorn.Config(
                AccessLog(RequestLog(app) if service.settings.log_requests else app),
                http=HttpProtocol,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,  # A client could claim another's address, and use its cache.
                timeout_keep_alive=75,  # This outlasts clients' timeouts, so that they close first.
                timeout_graceful_shutdown=math.ceil(service.settings.drain_timeout) + 2,
            )
        )
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let running requests finish within the drain timeout, and end the rest with an error."""
        seconds = self._service.settings.drain_timeout
        log.info("shutting down: running requests have %g s (PUNA_DRAIN_TIMEOUT)", seconds)
        deadline = time.monotonic() + seconds + _SAVING_SECONDS
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=seconds)
        self._replies.cut()
        closing = asyncio.create_task(self._service.close(deadline - time.monotonic()))
        await asyncio.wait([draining], timeout=_ERROR_LINE_SECONDS)
        for request in self.server_state.tasks:  # Some may still be receiving their bodies.
            request.cancel()
        await asyncio.gather(closing, draining)


def _answering_if_cancelled(app: ASGIApp) -> ASGIApp:
    """Only a shutdown cancels a request. uvicorn would give it a bare 500 and a traceback."""

    async def answering(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except asyncio.CancelledError:
            refusal = error_response(scope["path"], BusyError("the server is shutting down"))
            # The response may have begun, or the client may not be reading.
            with contextlib.suppress(RuntimeError, TimeoutError):
                await asyncio.wait_for(refusal(scope, receive, send), _ERROR_LINE_SECONDS)

    return answering


async def _serve(settings: Settings, listener: socket.socket, models_to_pull: list[str]) -> None:
    service = await Service.start(settings)
    try:
        # The port is held meanwhile, so an early client waits and then finds its model.
        if not await _unless_terminated(_pull_all(service, models_to_pull)):
            return
        server = _Server(service)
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
