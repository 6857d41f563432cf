"""JSON responses, errors in each API's shape, and streams that end when their client leaves."""

import asyncio
import logging
import re
import tempfile
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import ExitStack, aclosing
from functools import partial
from typing import Any, Generic, TypeVar

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from puna.api.http.json_encode import EncodedJson, JsonObject, encode, join_yielding, pieces_of
from puna.api.http.refusals import note_refusal, reason_of
from puna.errors import (
    BusyError,
    ClientLeftError,
    NotFoundError,
    PrivateError,
    PromptTooLongError,
    PunaError,
)

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 503: "overloaded_error"}
_OPENAI_CODES = {401: "invalid_api_key"}
_FIELD = re.compile(r"[a-z_]+[\w.\[\]]*(?=: )")  # An error about a field begins with its name.

KEEP_ALIVE_SECONDS = 3.0
_BYTES_AT_ONCE = 2**18

EventT = TypeVar("EventT")


def error_body(path: str, status: int, error: Exception | str) -> dict[str, Any]:
    if path.startswith("/v1/messages"):
        return _anthropic(status, error)
    if path.startswith("/v1/"):
        return _openai(status, error)
    return {"error": str(error)}


def _type(status: int, types: dict[int, str]) -> str:
    return types.get(status, "invalid_request_error" if status < 500 else "api_error")


def _openai(status: int, error: Exception | str) -> dict[str, Any]:
    message, code = str(error), _OPENAI_CODES.get(status)
    field = _FIELD.match(message) if status == 400 else None
    if isinstance(error, NotFoundError):
        code = "model_not_found"
    elif isinstance(error, PromptTooLongError):  # Clients recognise this wording, or the code.
        code = "context_length_exceeded"
        message = (
            f"This model's maximum context length is {error.limit} tokens. "
            f"However, your messages resulted in {error.tokens} tokens."
        )
    kind = _type(status, _TYPES)
    return {"error": {"message": message, "type": kind, "param": field and field[0], "code": code}}


def _anthropic(status: int, error: Exception | str) -> dict[str, Any]:
    message = str(error)
    if isinstance(error, PromptTooLongError):  # Claude Code parses both numbers from this text.
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
    return {"type": "error", "error": {"type": _type(status, _ANTHROPIC_TYPES), "message": message}}


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(value), status, headers, "application/json; charset=utf-8")


def error_response(path: str, error: Exception) -> Response:
    reported = _report(error)
    headers = (
        {"Retry-After": str(reported.retry_after)} if isinstance(reported, BusyError) else None
    )
    return json_response(error_body(path, reported.status, reported), reported.status, headers)


def _report(error: Exception) -> PunaError:
    """Log the error, at length if the server is to blame, and return what the client is told."""
    if isinstance(error, ClientDisconnect):
        return ClientLeftError("the client left")
    if not isinstance(error, PunaError):
        if isinstance(error, OSError):
            log.error("a request failed: %s", error)
            note_refusal(str(error))
        else:
            note_refusal(type(error).__name__)
            # Its message may quote the request, so only the client gets that.
            frames = "".join(traceback.format_tb(error.__traceback__)).splitlines()
            log.error("a request failed: %s", type(error).__name__, extra={"traceback": frames})
        return PunaError(f"{type(error).__name__}: {error}")
    note_refusal(reason_of(error))
    if isinstance(error, PrivateError):
        log.error("a request failed; the cause may quote it, so only its client is told")
    elif error.status >= 500:
        log.error("%s", error)
    return error


class OpenReplies:
    """The `StreamResponse`s in progress, so that a shutdown can end each with an error."""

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


class Framing:
    """How the lines of a stream go on the wire: here as NDJSON."""

    headers: tuple[tuple[bytes, bytes], ...] = ((b"content-type", b"application/x-ndjson"),)
    ending = b""  # It closes a stream that did not fail.

    def frame(self, line: JsonObject) -> Iterator[bytes]:
        yield from pieces_of(line)
        yield b"\n"

    def keep_alive(self) -> JsonObject | None:
        """Return a line that only keeps the connection alive, if the format has one."""
        return None

    def failure(self, body: JsonObject) -> list[JsonObject]:
        """Return the last lines of a stream that failed with this error body."""
        return [body]


_NDJSON = Framing()


class StreamResponse(Response):
    """Sends `lines` as a stream, or without `stream` only the last of them, as JSON.

    The status waits for the first line, so an error before that gets its own code. A later error
    becomes the last line. If the client leaves, `lines` is closed at once, wherever it is waiting.
    """

    def __init__(
        self, lines: AsyncGenerator[JsonObject], *, stream: bool, framing: Framing = _NDJSON
    ) -> None:
        self._lines = lines
        self._framing = framing
        self._writing = asyncio.Lock()
        self._written_at = 0.0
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
                    whole = await (self._stream(send) if self._is_streamed else self._last_line())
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
        await send({"type": "http.response.body", "body": self._failure(error)})
        return None

    async def _last_line(self) -> Response:
        try:
            async for line in self._lines:
                last = line
            return json_response(EncodedJson(await join_yielding(pieces_of(last))))
        except Exception as error:
            return error_response(self._path, error)

    async def _stream(self, send: Send) -> Response | None:
        try:
            first = await anext(self._lines)
        except Exception as error:
            return error_response(self._path, error)
        await send({"type": "http.response.start", "status": 200, "headers": self._framing.headers})
        self._has_begun = True
        keeper = asyncio.create_task(self._keep_alive(send))
        try:
            await self._write(send, first)
            async for line in self._lines:
                await self._write(send, line)
            ending = self._framing.ending
        except Exception as error:
            ending = self._failure(error)
        finally:
            keeper.cancel()
        await send({"type": "http.response.body", "body": ending})
        return None

    async def _write(self, send: Send, line: JsonObject) -> None:
        async with self._writing:  # Otherwise a keep-alive line could overtake a long line.
            body = await join_yielding(self._framing.frame(line))
            await send({"type": "http.response.body", "body": body, "more_body": True})
            self._written_at = time.monotonic()

    async def _keep_alive(self, send: Send) -> None:
        """Clients and proxies time out on silence, as during a long prefill or a tool call."""
        while True:
            if (left := self._written_at + KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(left)
            elif self._writing.locked():
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
            elif line := self._framing.keep_alive():
                await self._write(send, line)
            else:
                return

    def _failure(self, error: Exception) -> bytes:
        reported = _report(error)
        lines = self._framing.failure(error_body(self._path, reported.status, reported))
        return b"".join(piece for line in lines for piece in self._framing.frame(line))


def spooled_json_response(value: object) -> Response:
    """Write the whole value to a temporary file first, so that an error gets its HTTP status."""
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        file.writelines(pieces_of(value))
        headers = {"Content-Length": str(file.tell())}
        file.seek(0)
        closing = stack.pop_all()

    def chunks() -> Iterator[bytes]:
        with closing:
            yield from iter(partial(file.read, _BYTES_AT_ONCE), b"")

    return StreamingResponse(chunks(), 200, headers, "application/json; charset=utf-8")


class StreamEncoder(Framing, ABC, Generic[EventT]):
    """Encodes one reply for one API, as server-sent events or as a final response. It does no I/O.

    Its keep-alive is an event and not an SSE comment: openai-go has failed on comments, and Codex's
    idle timer does not see them.
    """

    headers = (
        (b"content-type", b"text/event-stream"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # Otherwise nginx would hold events back.
    )

    @abstractmethod
    def encode_event(self, event: EventT) -> Iterable[JsonObject]:
        """Return the lines to stream for the next event."""

    @abstractmethod
    def final_response(self) -> JsonObject:
        """Return the unstreamed response, once every event has been encoded."""

    def frame(self, line: JsonObject) -> Iterator[bytes]:
        name = f"event: {line['type']}\n" if "type" in line else ""
        yield f"{name}data: ".encode()
        yield from pieces_of(line)
        yield b"\n\n"

    def respond(self, events: AsyncGenerator[EventT], *, stream: bool) -> Response:
        async def lines() -> AsyncGenerator[JsonObject]:
            async with aclosing(events):
                async for event in events:
                    for line in self.encode_event(event):
                        yield line
            if not stream:
                yield self.final_response()

        return StreamResponse(lines(), stream=stream, framing=self)
