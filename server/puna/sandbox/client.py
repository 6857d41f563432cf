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

_MAX_CHILDREN = 8
_MAX_CHILDREN_PER_LANE = 2
_CANCEL_GRACE_SECONDS = 1  # A child that is still busy this long after a cancellation is stopped.
# Rendering takes well under a millisecond, so a burst of requests shares one child. Another is
# started only for a request that has been held up this long.
_SPAWN_AFTER_SECONDS = 0.25


class SandboxClient:
    def __init__(self, hang_timeout: float) -> None:
        self._hang_timeout = hang_timeout
        self._children: set[Child] = set()
        self._idle: asyncio.Queue[Child] = asyncio.Queue()
        self._idle.put_nowait(self._start())
        self._lanes: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, work: Callable[[], Result], lane: Hashable) -> Result:
        """Run a function from `jobs` in a child. Raise TemplateError if it exceeds a limit.

        Jobs with the same `lane` share a few children, so a slow template holds up no other.
        """
        async with self._lanes.setdefault(lane, asyncio.Semaphore(_MAX_CHILDREN_PER_LANE)):
            try:
                return await self._run_once(work)
            except WorkerDiedError:  # The child may have been killed before it saw this request.
                return await self._run_once(work)

    async def close(self) -> None:
        for child in self._children:
            child.stop("the server is shutting down")
        await asyncio.gather(*(child.life for child in self._children))

    async def _run_once(self, work: Callable[[], Result]) -> Result:
        child = await self._acquire()
        inbox = child.open(work)
        # A `finally` would be too early: a child stays busy after its caller is cancelled.
        inbox.on_complete = lambda: self._idle.put_nowait(child)
        try:
            result: Result = await inbox.next()
        except asyncio.CancelledError:
            loop = asyncio.get_running_loop()
            loop.call_later(_CANCEL_GRACE_SECONDS, _stop_if_busy, child, inbox)
            raise
        except WorkerDiedError:
            if child.exit_code != -signal.SIGPROF:
                raise
            raise OverrunError(TOO_SLOW) from None
        return result

    async def _acquire(self) -> Child:
        while True:
            try:
                async with asyncio.timeout(_SPAWN_AFTER_SECONDS):
                    child = await self._idle.get()
            except TimeoutError:
                if len(self._children) < _MAX_CHILDREN:
                    return self._start()
            else:
                if child.is_alive:
                    return child
                self._children.discard(child)
                return self._start()

    def _start(self) -> Child:
        child = Child("puna.sandbox.main", "the template sandbox")
        self._children.add(child)
        # The child calls whatever it is sent, so `int` serves as a ping.
        watch_for_hangs(child, int, self._hang_timeout)
        return child


def _stop_if_busy(child: Child, inbox: Inbox[Result]) -> None:
    if not inbox.is_complete:
        child.stop("the request that it worked for was cancelled")
