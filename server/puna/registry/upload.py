"""Sends one blob to a registry, a part at a time."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

import httpx

from puna.errors import BadRequestError, PunaError, UpstreamError
from puna.messages.progress import Progress
from puna.registry.client import HttpCall, Repository, location_of
from puna.registry.retries import RefusalError
from puna.store.manifests import Layer
from puna.store.names import ModelName
from puna.util.disk import digest_of_file, short_digest

MIN_PART_BYTES = 100 * 10**6  # These are Ollama's sizes, which its registry is known to accept.
_MAX_PART_BYTES = 1000 * 10**6
_PART_COUNT = 16
_CHUNK = 2**18
_MAX_SESSIONS = 3
_TIMEOUT_FACTOR = 10  # A registry may store or hash all that it got before it answers.
_NEXT_LOCATION = "docker-upload-location"
_BINARY = {"Content-Type": "application/octet-stream"}
# What a registry says when a broken connection has left it with other bytes than were meant.
_OUT_OF_STEP = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE,
)


class Upload:
    def __init__(self, repository: Repository, layer: Layer, path: Path) -> None:
        self._repository = repository
        self._client = repository.client
        self._layer = layer
        self._path = path
        self._part_hash = b""  # the MD5 of the last part that was read to its end
        self._timeout = _TIMEOUT_FACTOR * self._client.stall_seconds

    async def run(self) -> None:
        try:
            await self._send()
        except OSError as error:
            raise self._damaged(error.strerror or str(error)) from error
        self._report(self._layer.size)

    async def _is_there(self) -> bool:
        # Only a registry that has the blob points to it on a storage host.
        url = self._repository.blob_url(self._layer)
        call = HttpCall("HEAD", url, is_final=lambda answer: location_of(answer).host != url.host)
        try:
            await self._client.call(call)
        except RefusalError as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise
            return False
        return True

    async def _send(self) -> None:
        for session in range(1, _MAX_SESSIONS + 1):
            # Check each time, because the last session may have succeeded and lost its response.
            if await self._is_there() or not (url := await self._open_session()):
                return
            try:
                await self._fill_session(url)
                return
            except RefusalError as error:
                if error.code not in _OUT_OF_STEP:
                    raise
                if await asyncio.to_thread(digest_of_file, self._path) != self._layer.digest:
                    raise self._damaged("it does not match its digest") from None
                if session == _MAX_SESSIONS:
                    raise UpstreamError(f"cannot send {self._layer.digest}: {error}") from None
                self._client.warn(f"{error}; sending {short_digest(self._layer.digest)} afresh")

    async def _open_session(self) -> httpx.URL | None:
        """Returns None if the registry has mounted the blob from the parent model instead."""
        url = self._repository.uploads_url
        with suppress(BadRequestError):  # The parent may be empty, or a file's path.
            parent = ModelName.parse(self._layer.parent)
            source = f"{parent.namespace}/{parent.model}"
            url = url.copy_merge_params({"from": source, "mount": self._layer.digest})
        response, _ = await self._client.call(HttpCall("POST", url))
        return None if response.status_code == HTTPStatus.CREATED else _next_url(response)

    async def _fill_session(self, url: httpx.URL) -> None:
        size = self._layer.size
        step = min(max(size // _PART_COUNT, MIN_PART_BYTES), _MAX_PART_BYTES)
        offsets = range(0, size, step)
        hash_of_hashes = hashlib.md5(usedforsecurity=False)
        for offset in offsets:
            url = await self._send_part(url, offset, min(offset + step, size))
            hash_of_hashes.update(self._part_hash)
        etag = f"{hash_of_hashes.hexdigest()}-{len(offsets)}"  # This is S3's multipart ETag.
        # Append to the registry's query without re-encoding it, because it may be signed.
        added = str(httpx.QueryParams(digest=self._layer.digest, etag=etag)).encode()
        url = url.copy_with(query=b"&".join(filter(None, (url.query, added))))
        await self._client.call(HttpCall("PUT", url, _BINARY, read_timeout=self._timeout))

    async def _send_part(self, url: httpx.URL, start: int, end: int) -> httpx.URL:
        content = partial(self._read, start, end)
        headers = _BINARY | {"Content-Length": str(end - start)}
        placed = headers | {"Content-Range": f"{start}-{end - 1}", "X-Redirect-Uploads": "1"}
        patch = HttpCall("PATCH", url, placed, content, self._timeout, is_final=_is_to_storage)
        response, _ = await self._client.call(patch)
        if _is_to_storage(response):
            put = HttpCall("PUT", location_of(response), headers, content, self._timeout)
            await self._client.call(put)
        return _next_url(response)

    async def _read(self, start: int, end: int) -> AsyncIterator[bytes]:
        md5 = hashlib.md5(usedforsecurity=False)

        def read(offset: int, count: int) -> bytes:
            with self._path.open("rb", buffering=0) as file:
                file.seek(offset)
                data = file.read(count)
            if len(data) < count:
                raise self._damaged("it is cut short")
            md5.update(data)
            return data

        for offset in range(start, end, _CHUNK):
            self._report(offset)
            yield await asyncio.to_thread(read, offset, min(_CHUNK, end - offset))
        self._part_hash = md5.digest()

    def _damaged(self, reason: str) -> PunaError:
        return PunaError(f"cannot push {self._path} ({reason}); pull or create the model again")

    def _report(self, completed: int) -> None:
        layer = self._layer
        self._client.report(
            Progress(f"pushing {short_digest(layer.digest)}", layer.digest, layer.size, completed)
        )


def _is_to_storage(response: httpx.Response) -> bool:
    return response.status_code == HTTPStatus.TEMPORARY_REDIRECT


def _next_url(response: httpx.Response) -> httpx.URL:
    header = _NEXT_LOCATION if _NEXT_LOCATION in response.headers else "location"
    return location_of(response, header)
