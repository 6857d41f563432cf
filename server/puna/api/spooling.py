"""A JSON reply that is too large to build in memory, such as one with a vocabulary."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from fastapi import Response
from fastapi.responses import StreamingResponse

from puna.api.encoding import pieces_of

_BYTES_AT_ONCE = 2**18


def spooled_json_response(value: object) -> Response:
    """Blocks until all is read, so that a fault gets its status."""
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
