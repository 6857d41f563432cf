"""OLLAMA_DEBUG_LOG_REQUESTS: saves the body of each request for a reply, to send it again."""

import asyncio
import itertools
import logging
import tempfile
from pathlib import Path

from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)

_SAVED_ROUTES = ("/api/generate", "/api/chat", "/v1/")


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._folder = Path(tempfile.mkdtemp(prefix="puna-requests-"))  # for its owner alone
        self._numbers = itertools.count(1)
        log.warning("requests are saved in %s, with all their text", self._folder)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_saved = scope["path"].startswith(_SAVED_ROUTES)
        body = bytearray()

        async def receive_and_save() -> Message:
            message = await receive()
            body.extend(message.get("body", b""))
            if body and message["type"] == "http.request" and not message.get("more_body"):
                await self._save(scope["path"], body)
            return message

        await self._app(scope, receive_and_save if is_saved else receive, send)

    async def _save(self, route: str, body: bytearray) -> None:
        path = self._folder / f"{next(self._numbers):06}.json"
        try:
            await asyncio.to_thread(path.write_bytes, body)
        except OSError as error:
            log.warning("a request could not be saved: %s", error)
        else:
            log.info("the body of a request to %r is in %s", route, path)
