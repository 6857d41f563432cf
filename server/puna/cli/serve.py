"""`puna serve`."""

import asyncio
import contextlib
import errno
import gc
import logging
import socket
import time

import uvicorn
import uvloop

from puna.api.app import create_app
from puna.api.request_log import RequestLog
from puna.api.responses import OpenReplies
from puna.config import Address, Settings
from puna.errors import NotFoundError, PunaError
from puna.service import Service
from puna.store.names import ModelName

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2
_DRAIN_SECONDS = 5


def run_server(settings: Settings, models_to_pull: list[str]) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("puna").setLevel(logging.INFO)
    with listen(settings.address) as listener, contextlib.suppress(KeyboardInterrupt):
        uvloop.run(_serve(settings, listener, models_to_pull))


def listen(address: Address) -> socket.socket:
    where = f"{address.host}:{address.port}"
    try:
        if address.host in ("", "::") and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("::", address.port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=2048
            )
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server((address.host, address.port), family=family, backlog=2048)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise PunaError(f"cannot listen on {where} (OLLAMA_HOST): {error}") from None
        raise PunaError(
            f"port {address.port} is already in use on {address.host or 'this machine'}. Stop what "
            "has it (Ollama, or another Puna), or choose another, as in OLLAMA_HOST=127.0.0.1:11435"
        ) from None


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        self._replies = OpenReplies()
        app = create_app(service, self._replies)
        super().__init__(
            uvicorn.Config(
                RequestLog(app) if service.settings.log_requests else app,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=75,  # above the clients' own, so that they are the ones to close
                timeout_graceful_shutdown=_DRAIN_SECONDS + 1,
            )
        )
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Replies and transfers get a moment to end, and the rest an error line."""
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=_DRAIN_SECONDS)
        self._replies.cut()
        await self._service.close()
        await draining


async def _serve(settings: Settings, listener: socket.socket, models_to_pull: list[str]) -> None:
    service = Service.start(settings)
    try:
        # The port is held meanwhile, so an early client waits and then finds its model.
        for name in models_to_pull:
            await _pull_if_missing(service, name)
        server = _Server(service)
        gc.freeze()  # a full collection would otherwise walk every import between two tokens
        address = Address(settings.address.host, listener.getsockname()[1])
        log.info("Puna is ready on %s, with the models in %s", address.url, settings.models)
        await server.serve([listener])
    finally:
        await service.close()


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
