"""Gives each request an id, a log line and a count, and can save its body for debugging."""

import asyncio
import itertools
import json
import logging
import re
import secrets
import tempfile
import time
from http import HTTPStatus
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from puna.errors import ClientLeftError
from puna.metrics import count_request
from puna.tracing import Trace, begin_trace

log = logging.getLogger(__name__)

ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's clients read one, and Anthropic's the other.
_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_MAX_LOGGED_PATH = 200
_SAVED_ROUTES = ("/api/generate", "/api/chat", "/v1/", "/infill")
_IS_UNLOGGED = "puna.is_unlogged"


class AccessLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), ClientLeftError.status
        given = Headers(scope=scope).get(ID_HEADERS[0], "")
        trace = begin_trace(given if _USABLE_ID.fullmatch(given) else secrets.token_hex(8))

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name.encode(), trace.id.encode()) for name in ID_HEADERS]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            # uvloop sends the reply at the end of this iteration, and the log must not delay that.
            seconds = time.perf_counter() - started
            asyncio.get_running_loop().call_soon(_report, scope, trace, status, seconds)


def keep_out_of_log(scope: Scope) -> None:
    """A route that is polled every second would bury the lines that matter."""
    scope[_IS_UNLOGGED] = True


def _report(scope: Scope, trace: Trace, status: int, seconds: float) -> None:
    count_request(route.path if (route := scope.get("route")) else "other", status)
    if _IS_UNLOGGED in scope:
        return
    # The query is left out, as some clients put their key there.
    method, path = scope["method"], scope["raw_path"][:_MAX_LOGGED_PATH].decode("latin-1")
    fields = {
        "duration_ms": round(seconds * 1000, 1),
        "client": scope["client"][0] if scope["client"] else "",
        **trace.facts,
        **trace.counts,
    }
    details = " ".join(f"{name}={value}" for name, value in fields.items() if name != "error")
    # A route may refuse with a bare status, as a HEAD does.
    if status >= HTTPStatus.BAD_REQUEST and "error" not in fields:
        has_left = status == ClientLeftError.status
        fields["error"] = "the client left" if has_left else HTTPStatus(status).phrase.lower()
    if "error" in fields:  # In quotes, it cannot pass for other fields.
        details += f" error={json.dumps(fields['error'], ensure_ascii=False)}"
    fields |= {"method": method, "path": path, "status": status}
    log.info("%s %s %d %s", method, path, status, details, extra={"fields": fields, "trace": trace})


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._folder = Path(tempfile.mkdtemp(prefix="puna-requests-"))  # Its mode is 0700.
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
