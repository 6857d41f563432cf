"""Reads a request's body as JSON, whatever its Content-Type says, and compressed or not."""

import asyncio
import contextvars
import gzip
import io
import zlib
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from puna.api.http.admission import hold_memory
from puna.api.http.json_decode import begin_json_size, parse_json
from puna.errors import BadRequestError, TooLargeError
from puna.limits import MAX_BODY_BYTES
from puna.service import Service
from puna.util.validation import Fields

CODINGS = ("zstd", "gzip")

BodyT = TypeVar("BodyT", bound=Fields)
Result = TypeVar("Result")

_MAX_BYTES_ON_LOOP = 2**16
# Bodies have their own threads, so that large ones cannot take all those that read the store.
_readers = ThreadPoolExecutor(2, "body")


class _Direct(APIRoute):
    """Passes a handler the request and its path parameters, without FastAPI's slow injection."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        async def handle(request: Request) -> Response:
            response: Response = await self.endpoint(request, **request.path_params)
            return response

        return handle


def new_router(prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, route_class=_Direct)


def decompress(data: bytes | bytearray, coding: str, limit: int) -> bytes:
    """Return at most `limit` bytes, and never decompress more than that."""
    import zstandard  # Few servers ever need it.

    try:
        if coding == "gzip":
            with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
                return file.read(limit)
        with zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True) as reader:
            return reader.read(limit)
    except (zstandard.ZstdError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise BadRequestError(f"the request body is not valid {coding}: {error}") from None


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def read_body(request: Request, kind: type[BodyT]) -> BodyT:
    _check_size(int(request.headers.get("content-length", 0)))
    coding = request.headers.get("content-encoding", "").lower()
    data = bytearray()
    async for chunk in request.stream():
        _check_size(len(data) + len(chunk))
        hold_memory(request.scope, len(data) + len(chunk))
        data += chunk
    is_compressed = coding in CODINGS
    request.state.is_large = is_compressed or len(data) > _MAX_BYTES_ON_LOOP
    request.state.json_size = begin_json_size()

    def read() -> BodyT:
        text = decompress(data, coding, MAX_BODY_BYTES + 1) if is_compressed else data
        _check_size(len(text))
        if not text or text.isspace():
            raise BadRequestError("missing request body")
        return kind.read(parse_json(text))

    return await offload_if_large(request, read)


async def offload_if_large(request: Request, work: Callable[[], Result]) -> Result:
    """Run work that grows with the request's body, on a thread if that body is large."""
    if not request.state.is_large:
        return work()
    context = contextvars.copy_context()  # The log takes the request's id from it.
    result = await asyncio.get_running_loop().run_in_executor(_readers, context.run, work)
    hold_memory(request.scope, request.state.json_size.memory_bytes)
    return result


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise TooLargeError(f"the request body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
