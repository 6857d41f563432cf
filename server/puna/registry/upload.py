"""Sends one blob to a registry, in parts."""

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
_STREAMS = 16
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
        # These are the MD5 of each part, and how much of it has been sent, by the part's offset.
        self._part_hashes: dict[int, bytes] = {}
        self._sent: dict[int, int] = {}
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
        return None if response.status_code == HTTPStatus.CREATED else self._next_url(response)

    async def _fill_session(self, url: httpx.URL) -> None:
        self._sent.clear()
        size = self._layer.size
        step = min(max(size // _PART_COUNT, MIN_PART_BYTES), _MAX_PART_BYTES)
        offsets = range(0, size, step)
        streams = asyncio.Semaphore(self._client.streams(_STREAMS))
        # Each part's URL comes with the answer to the last one, so only the parts that the
        # registry redirects to a storage host can overlap.
        try:
            async with asyncio.TaskGroup() as puts:
                for offset in offsets:
                    await streams.acquire()
                    url, put = await self._offer_part(url, offset, min(offset + step, size))
                    if put:
                        task = puts.create_task(self._client.call(put))
                        task.add_done_callback(lambda _: streams.release())
                    else:
                        streams.release()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        hashes = b"".join(self._part_hashes[offset] for offset in offsets)
        hash_of_hashes = hashlib.md5(hashes, usedforsecurity=False)
        etag = f"{hash_of_hashes.hexdigest()}-{len(offsets)}"  # This is S3's multipart ETag.
        # Append to the registry's query without re-encoding it, because it may be signed.
        added = str(httpx.QueryParams(digest=self._layer.digest, etag=etag)).encode()
        url = url.copy_with(query=b"&".join(filter(None, (url.query, added))))
        await self._client.call(HttpCall("PUT", url, _BINARY, read_timeout=self._timeout))

    async def _offer_part(
        self, url: httpx.URL, start: int, end: int
    ) -> tuple[httpx.URL, HttpCall | None]:
        """Returns the next URL, and the request that is left to make if the part was redirected."""
        content = partial(self._read, start, end)
        headers = _BINARY | {"Content-Length": str(end - start)}
        placed = headers | {"Content-Range": f"{start}-{end - 1}", "X-Redirect-Uploads": "1"}
        patch = HttpCall("PATCH", url, placed, content, self._timeout, is_final=_is_to_storage)
        response, _ = await self._client.call(patch)
        put = None
        if _is_to_storage(response):
            put = HttpCall("PUT", location_of(response), headers, content, self._timeout)
        return self._next_url(response), put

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
            self._sent[start] = offset - start
            self._report(sum(self._sent.values()))
            yield await asyncio.to_thread(read, offset, min(_CHUNK, end - offset))
        self._part_hashes[start], self._sent[start] = md5.digest(), end - start

    def _next_url(self, response: httpx.Response) -> httpx.URL:
        header = _NEXT_LOCATION if _NEXT_LOCATION in response.headers else "location"
        url = location_of(response, header)
        self._client.trust_upload_host(url)
        return url

    def _damaged(self, reason: str) -> PunaError:
        return PunaError(f"cannot push {self._path} ({reason}); pull or create the model again")

    def _report(self, completed: int) -> None:
        layer = self._layer
        self._client.report(
            Progress(f"pushing {short_digest(layer.digest)}", layer.digest, layer.size, completed)
        )


def _is_to_storage(response: httpx.Response) -> bool:
    return response.status_code == HTTPStatus.TEMPORARY_REDIRECT
