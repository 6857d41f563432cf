"""Fetches a file's outline: its header, and a hole of the right size in place of its tensors.

That is enough for a dry load, and takes no room on the disk. An outline does not match its digest,
so it must never enter the real store.
"""

import asyncio
import os
from collections.abc import Callable, Mapping
from functools import partial
from http import HTTPStatus
from pathlib import Path

import httpx

from puna.errors import ModelFileError, UpstreamError
from puna.gguf.header import read_header
from puna.registry.client import HttpCall, RegistryClient
from puna.registry.download import RemoteFile, download_blobs
from puna.registry.retries import TransientError, host_of, retrying
from puna.store.blobs import Blobs
from puna.store.manifests import ADAPTER, DRAFT, PROJECTOR, WEIGHTS, Layer
from puna.util.disk import writing_in

_FIRST_BYTES = 2**18
_MAX_BYTES = 2**26  # The largest vocabularies take a quarter of this.
_GGUF_TYPES = (WEIGHTS, PROJECTOR, ADAPTER, DRAFT)

# Given a file and the number of bytes that it has so far, this says whether that is enough.
HasHeader = Callable[[Path, int], bool]


async def outline_blobs(
    client: RegistryClient, sources: Mapping[Layer, httpx.URL], blobs: Blobs
) -> None:
    """Small layers, such as the parameters, are downloaded whole."""
    for layer, url in sources.items():
        if layer.media_type in _GGUF_TYPES or layer.size > _MAX_BYTES:
            file = RemoteFile(url, blobs.path(layer.digest), layer.size, layer.digest)
            await outline(client, file, _has_gguf_header)
            try:
                if layer.media_type == WEIGHTS:
                    await asyncio.to_thread(read_header, file.path)
            except ModelFileError as error:
                raise ModelFileError(f"its file {error}") from None
        else:
            await download_blobs(client, {layer: url}, blobs)


async def outline_safetensors(client: RegistryClient, file: RemoteFile) -> None:
    def has_header(path: Path, fetched: int) -> bool:
        with path.open("rb") as content:
            return 8 + int.from_bytes(content.read(8), "little") <= fetched

    await outline(client, file, has_header)


async def outline(client: RegistryClient, file: RemoteFile, has_header: HasHeader) -> None:
    """A header that is damaged or too long is left for its reader to report."""
    with writing_in(file.path.parent):
        file.path.parent.mkdir(parents=True, exist_ok=True)
        file.path.touch()
        os.truncate(file.path, file.size)
    fetched = 0
    while fetched < min(file.size, _MAX_BYTES):
        end = min(file.size, max(_FIRST_BYTES, 2 * fetched))
        data = await retrying(partial(_get_range, client, file, fetched, end), client.warn)
        await asyncio.to_thread(_write_at, file.path, fetched, data)
        fetched = end
        if await asyncio.to_thread(has_header, file.path, fetched):
            return


def _has_gguf_header(path: Path, fetched: int) -> bool:
    try:
        return read_header(path).data_start <= fetched
    except ModelFileError:  # The hole's zeros may be to blame, unless this is no GGUF at all.
        with path.open("rb") as file:
            return file.read(4) != b"GGUF"


async def _get_range(client: RegistryClient, file: RemoteFile, start: int, end: int) -> bytearray:
    headers = {"Range": f"bytes={start}-{end - 1}"}
    call = HttpCall("GET", file.url, headers, read_timeout=file.read_timeout, gets_blob=True)
    data = bytearray()
    async with client.open(call) as response:
        host = host_of(response.url)
        # A server that ignores ranges sends the file from its start.
        first = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        if first and not response.headers.get("content-range", "").startswith(f"bytes {first}-"):
            raise UpstreamError(f"{host} sent another range than was asked for")
        async for chunk in response.aiter_raw():
            data += chunk
            if first + len(data) >= end:
                return data[start - first : end - first]
    raise TransientError(f"{host} sent only a part of the range that was asked for")


def _write_at(path: Path, offset: int, data: bytearray) -> None:
    with writing_in(path.parent), path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
