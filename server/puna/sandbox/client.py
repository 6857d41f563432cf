"""Runs template code in child processes, under limits of time and memory."""

import asyncio
import signal
from collections.abc import Callable, Hashable
from typing import TypeVar
from weakref import WeakValueDictionary

from puna.chat.render_limits import OverrunError
from puna.errors import WorkerDiedError
from puna.ipc.child import Child
from puna.ipc.link import Inbox
from puna.ipc.watchdog import watch_for_hangs
from puna.sandbox.jobs import TOO_SLOW

Result = TypeVar("Result")

_MOST_CHILDREN = 8
_MOST_CHILDREN_PER_LANE = 2
_ABANDONED_SECONDS = 1
# Rendering takes well under a millisecond, so a burst of requests shares one child. Another is
# started only for a request that has been held up this long.
_PATIENCE_SECONDS = 0.25


class SandboxClient:
    def __init__(self, hang_timeout: float) -> None:
        self._hang_timeout = hang_timeout
        self._children: set[Child] = set()
        self._idle: asyncio.Queue[Child] = asyncio.Queue()
        self._idle.put_nowait(self._start())
        self._lanes: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, work: Callable[[], Result], lane: Hashable) -> Result:
        """Call one of `jobs` in a child. Raises TemplateError past a limit.

        The jobs of one lane get only some of the children, so slow ones hold up no other lane.
        """
        places = self._lanes.setdefault(lane, asyncio.Semaphore(_MOST_CHILDREN_PER_LANE))
        async with places:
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
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(_ABANDONED_SECONDS, _stop_if_busy, child, inbox)
            raise
        except WorkerDiedError:
            if child.exit_code != -signal.SIGPROF:
                raise
            raise OverrunError(TOO_SLOW) from None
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
        child = Child("puna.sandbox.main", "the template sandbox")
        self._children.add(child)
        watch_for_hangs(child, int, self._hang_timeout)  # it calls whatever it is sent
        return child


def _stop_if_busy(child: Child, inbox: Inbox) -> None:
    if not inbox.is_complete:
        child.stop("the request that it worked for was cancelled")
