"""Turns a job that reports as it goes into the lines that a client reads."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine

from puna.types import Progress

_SECONDS_BETWEEN_LINES = 0.06


async def reports_of(
    job: Callable[[Callable[[Progress], None]], Coroutine[None, None, None]],
) -> AsyncGenerator[Progress]:
    """The job never waits for its reader, and is cancelled when the generator is closed."""
    unread: deque[Progress] = deque()

    def report(line: Progress) -> None:
        if unread and (unread[-1].status, unread[-1].digest) == (line.status, line.digest):
            unread.pop()
        unread.append(line)

    running = asyncio.create_task(job(report))
    try:
        await asyncio.sleep(0)  # for its first line
        while not running.done() or unread:
            if unread:
                yield unread.popleft()
            else:
                await asyncio.wait([running], timeout=_SECONDS_BETWEEN_LINES)
        running.result()
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
