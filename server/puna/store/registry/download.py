"""Brings blobs into the store: in parallel ranges, resuming, and verified."""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

import httpx

from puna.disk.space import require_free_space
from puna.errors import ModelFileError, PunaError, UpstreamError
from puna.store.blobs import Blobs
from puna.store.dialects import START_BYTES
from puna.store.manifests import WEIGHTS, Layer
from puna.store.registry.client import Ask, Client
from puna.store.registry.faults import PassingError, RefusalError, Result, host_of
from puna.store.registry.intake import Intake
from puna.store.registry.partial import Part, Partial
from puna.types import Progress

_CONTENT_RANGE = re.compile(r"bytes (\d{1,20})-\d+/(\d{1,20}|\*)")
_WATCH_SECONDS = 0.1


def short_digest(layer: Layer) -> str:
    return layer.digest.removeprefix("sha256:")[:12]


async def download_all(client: Client, sources: Mapping[Layer, httpx.URL], blobs: Blobs) -> None:
    """The weights come first, as their start may show that nothing more is worth fetching."""
    layers = sorted(sources, key=lambda layer: layer.media_type != WEIGHTS)
    folder = blobs.path(layers[0].digest).parent
    try:
        await asyncio.to_thread(_require_free_space, layers, blobs)
        for layer in layers:
            await _Download(client, sources[layer], layer, blobs).run()
    except OSError as error:
        raise PunaError(f"cannot download into {folder}: {error.strerror or error}") from error


def _require_free_space(layers: list[Layer], blobs: Blobs) -> None:
    sizes = {blobs.path(layer.digest): layer.size for layer in layers}
    needed = sum(size - Partial(path, size).saved_bytes() for path, size in sizes.items())
    require_free_space(next(iter(sizes)).parent, needed, "the download")


class _Download:
    def __init__(self, client: Client, url: httpx.URL, layer: Layer, blobs: Blobs) -> None:
        self._client = client
        self._url = url
        self._layer = layer
        self._partial = Partial(blobs.path(layer.digest), layer.size)
        self._is_accepted = layer.media_type != WEIGHTS
        # One thread, so that after a cancellation the file is closed behind the last write.
        self._disk = ThreadPoolExecutor(1, "download")

    async def run(self) -> None:
        try:
            if await self._take_turn():
                await self._complete()
            self._report(self._layer.size)
        finally:
            closed = asyncio.wrap_future(self._disk.submit(self._partial.close))
            self._disk.shutdown(wait=False)
            await asyncio.shield(closed)

    async def _take_turn(self) -> bool:
        """Watches another pull's download of this blob until it ends. False if the blob is here."""
        partial, seen = self._partial, 0
        while not await self._on_disk(partial.is_published):
            if await self._on_disk(partial.claim):
                return not await self._on_disk(partial.is_published)
            seen = max(seen, await self._on_disk(partial.saved_bytes))
            self._report(seen)
            await asyncio.sleep(_WATCH_SECONDS)
        return False

    async def _complete(self) -> None:
        partial = self._partial
        await self._on_disk(partial.resume)
        is_resumed = partial.completed > 0
        await self._fetch_missing()
        if partial.digest != self._layer.digest and is_resumed:
            self._client.warn(
                f"the unfinished {short_digest(self._layer)} was damaged; starting it afresh"
            )
            await self._on_disk(partial.restart)
            await self._fetch_missing()
        if partial.digest != self._layer.digest:
            await self._on_disk(partial.discard)
            raise UpstreamError(
                f"digest mismatch: {host_of(self._url)} sent {partial.digest} "
                f"for {self._layer.digest}; pull again"
            )
        await self._on_disk(partial.publish)

    async def _fetch_missing(self) -> None:
        waiting = deque(part for part in self._partial.parts if not part.is_whole)
        # One stream goes alone until the model is accepted and the server has honoured a range.
        all_may_go = asyncio.Event()

        async def stream(*, is_first: bool) -> None:
            if not is_first:
                await all_may_go.wait()
            while waiting:
                await self._fetch_part(waiting.popleft(), all_may_go)
            all_may_go.set()

        self._report(self._partial.completed)
        try:
            async with asyncio.TaskGroup() as streams:
                for number in range(min(self._client.streams, len(waiting))):
                    streams.create_task(stream(is_first=number == 0))
        except ExceptionGroup as faults:
            raise faults.exceptions[0] from None
        await self._judge_start()
        while await self._on_disk(self._partial.hash_more):
            pass

    async def _fetch_part(self, part: Part, all_may_go: asyncio.Event) -> None:
        try:
            while not part.is_whole:
                await self._client.retrying(
                    lambda: self._fetch_range(part, all_may_go), lambda: part.completed
                )
        except RefusalError as error:
            raise UpstreamError(f"cannot get the blob {self._layer.digest}: {error}") from None

    async def _fetch_range(self, part: Part, all_may_go: asyncio.Event) -> None:
        """Asks the registry each time, as the link that it gives may expire."""
        await self._judge_start()
        start, end = part.next, part.end if self._is_accepted else min(part.end, START_BYTES)
        if start >= end:
            return
        ask = Ask("GET", self._url, {"Range": f"bytes={start}-{end - 1}"})
        async with self._client.open(ask) as response:
            offset = self._first_byte(response)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                end = self._layer.size  # no ranges here, so this answer must fill every part
            elif self._is_accepted:
                all_may_go.set()
            await self._receive(response, Intake(offset, self._write), end)
        if part.next == start:
            raise PassingError(
                f"{host_of(response.url)} sent none of the range that was asked for "
                f"of the digest {self._layer.digest}"
            )

    async def _receive(self, response: httpx.Response, intake: Intake, end: int) -> None:
        try:
            async for chunk in response.aiter_raw():
                await intake.add(chunk)
                await self._judge_start()
                if intake.offset > end:
                    break
        finally:
            await intake.flush()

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
        if total.isdecimal() and int(total) != self._layer.size:
            raise UpstreamError(
                f"{host_of(response.url)} has {int(total):,} bytes for the digest "
                f"{self._layer.digest}, which should have {self._layer.size:,}"
            )
        return int(first)

    async def _judge_start(self) -> None:
        wanted = min(START_BYTES, self._layer.size)
        if self._is_accepted or self._partial.prefix < wanted:
            return
        if refusal := await self._on_disk(self._partial.refusal):
            # More than the start is what Ollama has downloaded, and may want to finish.
            if self._partial.completed < 2 * START_BYTES:
                await self._on_disk(self._partial.discard)
            raise ModelFileError(refusal)
        self._is_accepted = True

    def _report(self, completed: int) -> None:
        layer = self._layer
        self._client.report(
            Progress(f"pulling {short_digest(layer)}", layer.digest, layer.size, completed)
        )

    def _on_disk(self, work: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)
