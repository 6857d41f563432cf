"""A JSON reply that is too large to build in memory, such as one with a vocabulary."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice

from fastapi import Response
from fastapi.responses import StreamingResponse

from puna.api.responses import encode

_ITEMS_AT_ONCE = 4096
_BYTES_AT_ONCE = 2**18


def spooled_json_response(value: object) -> Response:
    """An iterator in a dict is sent as a list. Blocks until all is read, so faults get a status."""
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile())
        file.writelines(_pieces(value))
        headers = {"Content-Length": str(file.tell())}
        file.seek(0)
        closing = stack.pop_all()

    def chunks() -> Iterator[bytes]:
        with closing:
            yield from iter(partial(file.read, _BYTES_AT_ONCE), b"")

    return StreamingResponse(chunks(), 200, headers, "application/json; charset=utf-8")


def _pieces(value: object) -> Iterator[bytes]:
    comma = b""
    if isinstance(value, dict):
        yield b"{"
        for key, member in value.items():
            yield comma + encode(key) + b":"
            yield from _pieces(member)
            comma = b","
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        while items := list(islice(value, _ITEMS_AT_ONCE)):
            yield comma + encode(items)[1:-1]
            comma = b","
        yield b"]"
    else:
        yield encode(value)
