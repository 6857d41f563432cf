"""Takes a blob from a client."""

import asyncio
from collections.abc import AsyncIterator

from puna.errors import BadRequestError, PunaError
from puna.store.blobs import parse_digest
from puna.store.models import Store


async def receive_blob(store: Store, digest: str, chunks: AsyncIterator[bytes], size: int) -> bool:
    """False if the store had it already. `size` is 0 if the client has not said."""
    digest = parse_digest(digest)
    try:
        if is_new := not await asyncio.to_thread(store.claim, digest):
            await asyncio.to_thread(store.blobs.require_room, size, "the upload")
            await _write(store, digest, chunks)
    except PunaError:
        await _drain(chunks)
        raise
    await _drain(chunks)
    return is_new


async def _write(store: Store, digest: str, chunks: AsyncIterator[bytes]) -> None:
    with store.blobs.atomic_file() as atomic_file:
        async for chunk in chunks:
            await asyncio.to_thread(atomic_file.write, chunk)
        if atomic_file.digest != digest:
            raise BadRequestError(f"digest mismatch: expected {digest}, got {atomic_file.digest}")
        await asyncio.to_thread(store.publish, atomic_file)


async def _drain(chunks: AsyncIterator[bytes]) -> None:
    """A client that is still sending would see a reset, and not the answer."""
    async for _ in chunks:
        pass
