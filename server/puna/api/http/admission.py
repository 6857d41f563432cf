"""Keeps a crowd of requests from taking the event loop, or the memory, all at once."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send

from puna.errors import BusyError
from puna.limits import MAX_TOTAL_BODY_BYTES, MAX_USUAL_BODY_BYTES

_STARTS_PER_ITERATION = 8  # Starting a request holds the event loop for about half a millisecond.
_HOLDER = "puna.holder"


class Admission:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._starts = asyncio.Semaphore(_STARTS_PER_ITERATION)
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] not in ("GET", "HEAD"):  # So /health and its like overtake a burst.
            await self._starts.acquire()
            asyncio.get_running_loop().call_soon(self._starts.release)
        own_bytes = 0

        def hold(size: int) -> None:
            nonlocal own_bytes
            others = self._held_bytes - own_bytes
            if others and size > max(MAX_USUAL_BODY_BYTES, MAX_TOTAL_BODY_BYTES - others):
                raise BusyError(
                    f"server busy: the requests that are running or waiting may hold "
                    f"{MAX_TOTAL_BODY_BYTES >> 20} MiB, and this one does not fit beside them; "
                    "try again"
                )
            own_bytes, self._held_bytes = size, others + size

        scope[_HOLDER] = hold
        try:
            await self._app(scope, receive, send)
        finally:
            self._held_bytes -= own_bytes


def hold_memory(scope: Scope, size: int) -> None:
    """Count this request as `size` bytes until it ends. Raises BusyError if they are not free."""
    scope[_HOLDER](size)
