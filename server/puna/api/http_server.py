"""uvicorn with Puna's application, and a shutdown that ends every reply."""

import asyncio
import contextlib
import logging
import math
import socket
import time

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from puna.api.app import create_app
from puna.api.http.access_log import AccessLog, RequestLog
from puna.api.http.protocol import HttpProtocol
from puna.api.http.responses import OpenReplies, error_response
from puna.errors import BusyError
from puna.service import Service

log = logging.getLogger(__name__)

_ERROR_LINE_SECONDS = 0.5  # Replies that were cut short get this long to send their error lines.


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, saving_seconds: float) -> None:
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
        self._service, self._saving_seconds = service, saving_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let running requests finish within the drain timeout, and end the rest with an error."""
        seconds = self._service.settings.drain_timeout
        log.info("shutting down: running requests have %g s (PUNA_DRAIN_TIMEOUT)", seconds)
        deadline = time.monotonic() + seconds + self._saving_seconds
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
