"""Replies that hold vectors. Each is encoded as it arrives, so a large reply stalls no other."""

import base64
import struct
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable

from fastapi import Response

from puna.api.encoding import EncodedJson, JsonObject, encode
from puna.api.responses import StreamResponse


def as_numbers(vector: bytes) -> bytes:
    """A JSON array. Nine digits give a float32 back exactly."""
    count = len(vector) // 4
    return b"[%b]" % (b",".join([b"%.9g"] * count) % struct.unpack(f"<{count}f", vector))


def as_base64(vector: bytes) -> bytes:
    return b'"%b"' % base64.b64encode(vector)


def json_array(items: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(items)


def with_member(fields: JsonObject, key: str, value: bytes) -> EncodedJson:
    """`fields`, after a member that is JSON already."""
    rest = b"," + encode(fields)[1:] if fields else b"}"
    return EncodedJson(b"".join((b"{", encode(key), b":", value, rest)))


def while_client_waits(reply: Callable[[], Awaitable[JsonObject]]) -> Response:
    """The work is cancelled if its client leaves."""

    async def lines() -> AsyncGenerator[JsonObject]:
        yield await reply()

    return StreamResponse(lines(), stream=False)
