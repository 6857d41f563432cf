"""Replies as server-sent events, which is how OpenAI and Anthropic stream."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Generic, TypeVar

from fastapi import Response

from puna.api.encoding import JsonObject, pieces_of
from puna.api.responses import Framing, StreamResponse
from puna.service.requests import Done, Started
from puna.types import Delta, ToolCall

ReplyEvent = Started | Delta | Done
EventT = TypeVar("EventT")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False, separators=(",", ":"))


async def without_reply(events: AsyncGenerator[ReplyEvent]) -> AsyncGenerator[ReplyEvent]:
    """For a limit of no tokens. The engine has been asked for one, which is its least."""
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Done):
                usage = event.usage and replace(event.usage, eval_count=0)
                yield replace(event, reason="length", usage=usage)
            elif not isinstance(event, Delta):
                yield event


class StreamEncoder(Framing, ABC, Generic[EventT]):
    """One reply in one dialect. It does no I/O, and what it streams it also keeps for `whole`.

    Its filler is an event and not a comment: openai-go has failed on comments, and Codex's idle
    timer does not see them.
    """

    headers = (
        (b"content-type", b"text/event-stream"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # or nginx would hold events back
    )

    @abstractmethod
    def read(self, event: EventT) -> Iterable[JsonObject]:
        """What to stream for the next event."""

    @abstractmethod
    def whole(self) -> JsonObject:
        """The reply that is not streamed, once every event has been read."""

    def frame(self, line: JsonObject) -> Iterator[bytes]:
        name = f"event: {line['type']}\n" if "type" in line else ""
        yield f"{name}data: ".encode()
        yield from pieces_of(line)
        yield b"\n\n"

    def respond(self, events: AsyncGenerator[EventT], *, stream: bool) -> Response:
        async def lines() -> AsyncGenerator[JsonObject]:
            async with aclosing(events):
                async for event in events:
                    for line in self.read(event):
                        yield line
            if not stream:
                yield self.whole()

        return StreamResponse(lines(), stream=stream, framing=self)
