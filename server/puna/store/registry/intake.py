"""Gathers one stream's small chunks into fewer writes."""

import asyncio
from collections.abc import Callable

_BATCH_BYTES = 2**19
_LONGEST_WAIT_SECONDS = 0.1


class WriteBuffer:
    """No byte waits long for the disk, so a kill loses little even on a stalled connection."""

    def __init__(
        self, offset: int, write: Callable[[int, bytearray], asyncio.Future[None]]
    ) -> None:
        self.offset = offset  # of the next byte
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
            self._timer = loop.call_later(_LONGEST_WAIT_SECONDS, self._start_write)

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
