"""Reads a request's body as JSON, whatever its Content-Type says."""

import json
import re
from typing import TypeVar

from fastapi import Request

from puna.api.compression import decompress
from puna.errors import BadRequestError, TooLargeError
from puna.service import Service
from puna.validation import Fields

Body = TypeVar("Body", bound=Fields)

LARGEST_BODY = 64 * 2**20
DEEPEST_NESTING = 100
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def read_body(request: Request, kind: type[Body]) -> Body:
    too_large = TooLargeError(f"the request body is over the limit of {LARGEST_BODY >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > LARGEST_BODY:
            raise too_large
    if request.headers.get("content-encoding", "").lower() == "zstd":
        data = bytearray(decompress(data, LARGEST_BODY + 1))
        if len(data) > LARGEST_BODY:
            raise too_large
    if not data.strip():
        raise BadRequestError("missing request body")
    return kind.read(parse_json(data))


def parse_json(data: bytes | bytearray) -> object:
    """As in Go, invalid UTF-8 and half a surrogate pair both become U+FFFD."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        value = json.loads(text)
        if text.count("[") + text.count("{") > DEEPEST_NESTING:
            _check_nesting(value)
        if _ESCAPED_SURROGATE.search(text):
            halves = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
            value = json.loads(halves.decode("utf-16", "replace"))
    except RecursionError:
        raise BadRequestError(
            f"the request body is nested more than {DEEPEST_NESTING} levels deep"
        ) from None
    except ValueError as error:
        raise BadRequestError(f"the request body is not valid JSON: {error}") from None
    return value


def _check_nesting(value: object) -> None:
    level = [value]
    for _ in range(DEEPEST_NESTING + 1):
        level = [
            item
            for parent in level
            if isinstance(parent, dict | list)
            for item in (parent.values() if isinstance(parent, dict) else parent)
        ]
    if level:
        raise RecursionError
