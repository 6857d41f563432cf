"""Gives each request an id, and when it ends one line in the log and a count."""

import asyncio
import logging
import re
import secrets
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from puna.errors import ClientLeftError
from puna.metrics import count_request
from puna.tracing import Trace, begin_trace

log = logging.getLogger(__name__)

ID_HEADERS = ("x-request-id", "request-id")  # where OpenAI's clients look, and Anthropic's
_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_LONGEST_PATH = 200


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
            # uvloop sends the reply at the end of this turn, and it should not wait for the log.
            seconds = time.perf_counter() - started
            asyncio.get_running_loop().call_soon(_report, scope, trace, status, seconds)


def _report(scope: Scope, trace: Trace, status: int, seconds: float) -> None:
    count_request(route.path if (route := scope.get("route")) else "other", status)
    # The query is left out, as some clients put their key there.
    method, path = scope["method"], scope["raw_path"][:_LONGEST_PATH].decode("latin-1")
    fields = {
        "duration_ms": round(seconds * 1000, 1),
        "client": scope["client"][0] if scope["client"] else "",
        **trace.facts,
        **trace.counts,
    }
    details = " ".join(f"{name}={value}" for name, value in fields.items())
    fields |= {"method": method, "path": path, "status": status}
    log.info("%s %s %d %s", method, path, status, details, extra={"fields": fields, "trace": trace})
