"""Runs a transfer beside the server, and turns its reports into the lines that a client reads."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from puna.types import Progress

_SECONDS_BETWEEN_LINES = 0.06


class _Unread:
    """Of a run of lines about one thing, only the newest is kept."""

    def __init__(self) -> None:
        self._lines: list[Progress] = []
        self._lock = threading.Lock()

    def add(self, line: Progress) -> None:
        with self._lock:
            last = self._lines[-1] if self._lines else None
            if last and (last.status, last.digest) == (line.status, line.digest):
                self._lines.pop()
            self._lines.append(line)

    def take(self) -> list[Progress]:
        with self._lock:
            lines, self._lines = self._lines, []
        return lines


async def reports_of(
    job: Callable[[Callable[[Progress], None]], Coroutine[None, None, None]],
) -> AsyncGenerator[Progress]:
    """The job never waits for its reader, and is cancelled when the generator is closed.

    It has a thread and a plain asyncio loop: the server's uvloop would buffer 8 MB for each fast
    stream, and would keep replies waiting behind them.
    """
    unread, loop = _Unread(), asyncio.SelectorEventLoop()
    running = loop.create_task(job(unread.add))

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(asyncio.wait([running]))
            if not running.cancelled():
                running.result()

    thread = ThreadPoolExecutor(1, "transfer")
    ended = asyncio.wrap_future(thread.submit(run))
    thread.shutdown(wait=False)
    try:
        has_ended = False
        while not has_ended:
            await asyncio.wait([ended], timeout=_SECONDS_BETWEEN_LINES)
            has_ended = ended.done()
            for line in unread.take():
                yield line
        ended.result()
    finally:
        with suppress(RuntimeError):  # its loop has closed
            loop.call_soon_threadsafe(running.cancel)
        await asyncio.gather(ended, return_exceptions=True)
