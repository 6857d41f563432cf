"""JSON replies, and streams of them that end when their client leaves."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import asdict
from datetime import datetime
from typing import Any

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from puna.api.faults import error_body
from puna.errors import BusyError, PunaError
from puna.types import Progress

log = logging.getLogger(__name__)

Line = dict[str, Any]

_encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_NDJSON = [(b"content-type", b"application/x-ndjson")]


class Encoded(Line):
    """A line whose JSON has been written already."""

    def __init__(self, data: bytes) -> None:
        self.data = data


def encode(value: object) -> bytes:
    if isinstance(value, Encoded):
        return value.data
    text = _encoder.encode(value)
    if not text.isascii():
        for line_break in "\u2028\u2029\x85":  # some line readers split at these
            text = text.replace(line_break, f"\\u{ord(line_break):04x}")
    return text.encode(errors="replace")


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now() if seconds is None else datetime.fromtimestamp(seconds)
    return moment.astimezone().isoformat(timespec="microseconds")


def without_empty(fields: Line) -> Line:
    return {key: value for key, value in fields.items() if value}


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(value), status, headers, "application/json; charset=utf-8")


def error_response(path: str, error: Exception) -> Response:
    named = _named(error)
    headers = {"Retry-After": "1"} if isinstance(named, BusyError) else None
    return json_response(error_body(path, named.status, named), named.status, headers)


def _named(error: Exception) -> PunaError:
    if isinstance(error, ClientDisconnect):
        return PunaError("the client left")
    if not isinstance(error, PunaError):
        log.error("a request failed", exc_info=None if isinstance(error, OSError) else error)
        return PunaError(f"{type(error).__name__}: {error}")
    if error.status >= 500:
        log.error("%s", error)
    return error


async def progress_lines(progress: AsyncGenerator[Progress]) -> AsyncGenerator[Line]:
    async with aclosing(progress):
        async for line in progress:
            yield {key: value for key, value in asdict(line).items() if value is not None}


class OpenReplies:
    """The `Lines` that are being sent, so that a shutdown can end each with an error."""

    def __init__(self) -> None:
        self.deadlines: set[asyncio.Timeout] = set()
        self.are_cut = False

    def cut(self) -> None:
        self.are_cut = True
        for deadline in self.deadlines:
            _expire(deadline)


def _expire(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)


class Lines(Response):
    """Sends `lines` as NDJSON, or without `stream` only the last of them, as JSON.

    The status waits for the first line, so a fault before it gets its own code; a later one is the
    last line. If the client leaves, `lines` is closed at once, wherever it is waiting.
    """

    def __init__(self, lines: AsyncGenerator[Line], *, stream: bool) -> None:
        self._lines = lines
        self._is_streamed = stream
        self._has_begun = False
        self._path = ""
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch(presence: asyncio.Timeout) -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            _expire(presence)

        self._path = scope["path"]
        replies: OpenReplies = scope["app"].state.replies
        try:
            async with aclosing(self._lines), asyncio.timeout(None) as presence:
                watcher = asyncio.create_task(watch(presence))
                replies.deadlines.add(presence)
                try:
                    whole = await (self._stream(send) if self._is_streamed else self._fold())
                finally:
                    replies.deadlines.remove(presence)
                    watcher.cancel()
        except TimeoutError:
            whole = await self._end_for_shutdown(send) if replies.are_cut else None
        if whole:
            await whole(scope, receive, send)

    async def _end_for_shutdown(self, send: Send) -> Response | None:
        error = BusyError("the server is shutting down")
        if not self._has_begun:
            return error_response(self._path, error)
        await send({"type": "http.response.body", "body": encode({"error": str(error)}) + b"\n"})
        return None

    async def _fold(self) -> Response:
        try:
            async for line in self._lines:
                last = line
        except Exception as error:
            return error_response(self._path, error)
        return json_response(last)

    async def _stream(self, send: Send) -> Response | None:
        async def write(line: Line) -> None:
            await send(
                {"type": "http.response.body", "body": encode(line) + b"\n", "more_body": True}
            )

        try:
            first = await anext(self._lines)
        except Exception as error:
            return error_response(self._path, error)
        await send({"type": "http.response.start", "status": 200, "headers": _NDJSON})
        self._has_begun = True
        await write(first)
        try:
            async for line in self._lines:
                await write(line)
        except Exception as error:
            await write({"error": str(_named(error))})
        await send({"type": "http.response.body"})
        return None
