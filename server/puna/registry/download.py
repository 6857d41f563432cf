"""Downloads files: in parallel ranges, resuming, and verified."""

import asyncio
import functools
import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import httpx

from puna.errors import ModelFileError, PunaError, UpstreamError
from puna.gguf.ollama_layouts import START_BYTES
from puna.messages.progress import Progress
from puna.registry.client import HttpCall, RegistryClient
from puna.registry.partial import BlobPart, PartialBlob
from puna.registry.retries import RefusalError, Result, TransientError, host_of, retrying
from puna.store.blobs import Blobs
from puna.store.manifests import WEIGHTS, Layer
from puna.util.disk import short_digest

_BLOB = "sha256:"
_SHA256 = re.compile(r"(?:sha256:)?([0-9a-f]{64})")
_GIT_HASHES = {40: "sha1", 64: "sha256"}  # An id's length tells its hash.
_STREAMS = 4
_BATCH_BYTES = 2**19
_FLUSH_SECONDS = 0.1
_CONTENT_RANGE = re.compile(r"bytes (\d{1,20})-\d+/(\d{1,20}|\*)")
_POLL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class RemoteFile:
    url: httpx.URL
    path: Path  # It is saved here.
    size: int
    # A blob's digest, or the Hub's ETag: the SHA-256 of a large file, and git's id of a small one.
    checksum: str
    is_gguf_model: bool = False
    read_timeout: float | None = None

    @property
    def digest(self) -> str:
        """Clients use this only to tell progress lines apart, so it may be made up."""
        if known := _SHA256.fullmatch(self.checksum):
            return _BLOB + known[1]
        return _BLOB + hashlib.sha256(f"{self.path.name} {self.checksum}".encode()).hexdigest()

    def is_intact(self, copy: Path, digest: str) -> bool:
        """`digest` is the SHA-256 of `copy`. May block on the disk."""
        if digest == self.digest or self.checksum.startswith(_BLOB):
            return digest == self.digest
        algorithm = _GIT_HASHES.get(len(self.checksum))
        if not (algorithm and re.fullmatch(r"[0-9a-f]+", self.checksum)):
            return True  # A mirror's own ETag says nothing about the content.
        git_id = hashlib.new(algorithm, b"blob %d\0" % self.size, usedforsecurity=False)
        with copy.open("rb") as content:
            return hashlib.file_digest(content, lambda: git_id).hexdigest() == self.checksum


async def download_blobs(
    client: RegistryClient, sources: Mapping[Layer, httpx.URL], blobs: Blobs
) -> None:
    """The weights come first, as their start may show that nothing more is worth fetching."""
    files = [
        RemoteFile(
            url, blobs.path(layer.digest), layer.size, layer.digest, layer.media_type == WEIGHTS
        )
        for layer, url in sources.items()
    ]
    files.sort(key=lambda file: not file.is_gguf_model)
    needed = await asyncio.to_thread(missing_bytes, files)
    await asyncio.to_thread(blobs.require_room, needed, "the download")
    for file in files:
        await download(client, file)


async def download(client: RegistryClient, file: RemoteFile) -> None:
    """The file gets its name only once it is complete and verified."""
    try:
        await _Download(client, file).run()
    except OSError as error:
        reason = error.strerror or error
        raise PunaError(f"cannot download into {file.path.parent}: {reason}") from error


def missing_bytes(files: Iterable[RemoteFile]) -> int:
    sizes = {file.path: file.size for file in files}
    return sum(size - PartialBlob(path, size).saved_bytes() for path, size in sizes.items())


class WriteBuffer:
    """Batches writes, with a timer so that a kill loses little even on a stalled connection."""

    def __init__(
        self, offset: int, write: Callable[[int, bytearray], asyncio.Future[None]]
    ) -> None:
        self.offset = offset  # The next byte goes here.
        self._flushed = offset
        self._write = write
        self._batch = bytearray()
        self._writes: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def add(self, chunk: bytes) -> None:
        self._batch += chunk
        self.offset += len(chunk)
        if self.offset - self._flushed >= _BATCH_BYTES:
            await self.flush()
        elif not self._timer:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_FLUSH_SECONDS, self._start_write)

    async def flush(self) -> None:
        self._start_write()
        writes, self._writes, self._flushed = self._writes, [], self.offset
        await asyncio.gather(*writes)

    def _start_write(self) -> None:
        if self._timer:
            self._timer.cancel()
        batch, self._batch, self._timer = self._batch, bytearray(), None
        if batch:
            self._writes.append(self._write(self.offset - len(batch), batch))


class _Download:
    def __init__(self, client: RegistryClient, file: RemoteFile) -> None:
        self._client = client
        self._file = file
        self._partial = PartialBlob(file.path, file.size)
        self._is_accepted = not file.is_gguf_model
        # With a single thread, a cancelled download closes its file after the last write.
        self._disk = ThreadPoolExecutor(1, "download")

    async def run(self) -> None:
        try:
            if await self._acquire():
                await self._complete()
            self._report(self._file.size)
        finally:
            closed = asyncio.wrap_future(self._disk.submit(self._partial.close))
            self._disk.shutdown(wait=False)
            await asyncio.shield(closed)

    async def _acquire(self) -> bool:
        """Waits for any other download of this blob. Returns False if the blob is then here."""
        partial, seen = self._partial, 0
        while not await self._on_disk(partial.is_published):
            if await self._on_disk(partial.claim):
                return not await self._on_disk(partial.is_published)
            seen = max(seen, await self._on_disk(partial.saved_bytes))
            self._report(seen)
            await asyncio.sleep(_POLL_SECONDS)
        return False

    async def _complete(self) -> None:
        partial = self._partial
        await self._on_disk(partial.resume)
        is_resumed = partial.completed > 0
        is_intact = await self._fetch_and_verify()
        if is_resumed and not is_intact:
            self._client.warn(
                f"the unfinished {short_digest(self._file.digest)} was damaged; starting it afresh"
            )
            await self._on_disk(partial.restart)
            is_intact = await self._fetch_and_verify()
        if not is_intact:
            await self._on_disk(partial.discard)
            raise UpstreamError(
                f"digest mismatch: {host_of(self._file.url)} sent {partial.digest} "
                f"for {self._file.checksum}; pull again"
            )
        await self._on_disk(partial.publish)

    async def _fetch_and_verify(self) -> bool:
        partial = self._partial
        await self._fetch_missing()
        await self._check_header()
        while await self._on_disk(partial.hash_more):
            pass
        return await self._on_disk(self._file.is_intact, partial.path, partial.digest)

    async def _fetch_missing(self) -> None:
        waiting = deque(part for part in self._partial.parts if not part.is_whole)
        # One stream goes alone until the model is accepted and the server has honoured a range.
        go_parallel = asyncio.Event()

        async def stream(*, is_first: bool) -> None:
            if not is_first:
                await go_parallel.wait()
            while waiting:
                await self._fetch_part(waiting.popleft(), go_parallel)
            go_parallel.set()

        self._report(self._partial.completed)
        try:
            async with asyncio.TaskGroup() as streams:
                for number in range(min(self._client.streams(_STREAMS), len(waiting))):
                    streams.create_task(stream(is_first=number == 0))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _fetch_part(self, part: BlobPart, go_parallel: asyncio.Event) -> None:
        attempt = functools.partial(self._fetch_range, part, go_parallel)
        try:
            while not part.is_whole:
                await retrying(attempt, self._client.warn, lambda: part.completed)
        except RefusalError as error:
            raise UpstreamError(f"cannot get the blob {self._file.checksum}: {error}") from None

    async def _fetch_range(self, part: BlobPart, go_parallel: asyncio.Event) -> None:
        """Goes through the registry each time, because the link that it redirects to may expire."""
        await self._check_header()
        start, end = part.next, part.end if self._is_accepted else min(part.end, START_BYTES)
        if start >= end:
            return
        headers = {"Range": f"bytes={start}-{end - 1}"}
        call = HttpCall(
            "GET", self._file.url, headers, read_timeout=self._file.read_timeout, gets_blob=True
        )
        async with self._client.open(call) as response:
            offset = self._first_byte(response)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                end = self._file.size  # The server ignores ranges, so this fills every part.
            elif self._is_accepted:
                go_parallel.set()
            await self._receive(response, WriteBuffer(offset, self._write), end)
        if part.next == start:
            raise TransientError(
                f"{host_of(response.url)} sent none of the range that was asked for "
                f"of the digest {self._file.checksum}"
            )

    async def _receive(self, response: httpx.Response, buffer: WriteBuffer, end: int) -> None:
        try:
            async for chunk in response.aiter_raw():
                await buffer.add(chunk)
                await self._check_header()
                if buffer.offset > end:
                    break
        finally:
            await buffer.flush()

    def _write(self, offset: int, data: bytearray) -> asyncio.Future[None]:
        written = self._on_disk(self._partial.write, offset, data)
        written.add_done_callback(lambda _: self._report(self._partial.completed))
        return written

    def _first_byte(self, response: httpx.Response) -> int:
        first, total = "0", response.headers.get("content-length", "")
        if response.status_code == HTTPStatus.PARTIAL_CONTENT:
            given = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
            if not given:
                raise UpstreamError(f"{host_of(response.url)} sent a range without saying which")
            first, total = given.groups()
        if total.isdecimal() and int(total) != self._file.size:
            raise UpstreamError(
                f"{host_of(response.url)} has {int(total):,} bytes for the digest "
                f"{self._file.checksum}, which should have {self._file.size:,}"
            )
        return int(first)

    async def _check_header(self) -> None:
        """Refuses a model that Puna cannot run as soon as its header has arrived."""
        wanted = min(START_BYTES, self._file.size)
        if self._is_accepted or self._partial.prefix < wanted:
            return
        if refusal := await self._on_disk(self._partial.refusal):
            # If there is more than the start, Ollama downloaded it and may want to finish.
            if self._partial.completed < 2 * START_BYTES:
                await self._on_disk(self._partial.discard)
            raise ModelFileError(refusal)
        self._is_accepted = True

    def _report(self, completed: int) -> None:
        digest = self._file.digest
        self._client.report(
            Progress(f"pulling {short_digest(digest)}", digest, self._file.size, completed)
        )

    def _on_disk(self, work: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)
