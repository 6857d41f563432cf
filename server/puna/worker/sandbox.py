"""Runs template code in child processes, under limits of time and memory."""

import asyncio
import signal
from collections.abc import Callable
from typing import TypeVar

from puna.errors import TemplateError, WorkerDiedError
from puna.worker.child import Child
from puna.worker.sandbox_jobs import TOO_SLOW
from puna.worker.watchdog import watch_for_hangs

Result = TypeVar("Result")

_MOST_CHILDREN = 4
# Rendering takes well under a millisecond, so a burst of requests shares one child. Another is
# started only for a request that has been held up this long.
_PATIENCE_SECONDS = 0.25


class Sandbox:
    def __init__(self, hang_timeout: float) -> None:
        self._hang_timeout = hang_timeout
        self._children: set[Child] = set()
        self._idle: asyncio.Queue[Child] = asyncio.Queue()
        self._idle.put_nowait(self._start())

    async def run(self, work: Callable[[], Result]) -> Result:
        """Call one of `sandbox_jobs` in a child. Raises TemplateError past a limit."""
        try:
            return await self._run_once(work)
        except WorkerDiedError:  # it may have been killed before it saw this request
            return await self._run_once(work)

    async def close(self) -> None:
        for child in self._children:
            child.stop("the server is shutting down")
        await asyncio.gather(*(child.life for child in self._children))

    async def _run_once(self, work: Callable[[], Result]) -> Result:
        child = await self._take()
        inbox = child.open(work)
        # Not in a `finally`: if the caller leaves, the child is still busy until it answers.
        inbox.on_complete = lambda: self._idle.put_nowait(child)
        try:
            result: Result = await inbox.next()
        except WorkerDiedError:
            if child.exit_code != -signal.SIGPROF:
                raise
            raise TemplateError(TOO_SLOW) from None
        return result

    async def _take(self) -> Child:
        while True:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    child = await self._idle.get()
            except TimeoutError:
                if len(self._children) < _MOST_CHILDREN:
                    return self._start()
            else:
                if child.is_alive:
                    return child
                self._children.discard(child)
                return self._start()

    def _start(self) -> Child:
        child = Child("puna.worker.sandbox_main", "the template sandbox")
        self._children.add(child)
        watch_for_hangs(child, int, self._hang_timeout)  # it calls whatever it is sent
        return child
