"""The front's end of a message link: many requests at once, each with its own answers."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from puna.errors import PunaError, WorkerDiedError
from puna.ipc.channel import Cancel
from puna.tracing import current_trace

# Answers that are handled before the event loop gets a turn. A fast model would otherwise keep
# every other request waiting.
ANSWERS_PER_TURN = 128


@dataclass(frozen=True, slots=True)
class ReplicaLoad:
    """What one replica has of a model's work."""

    node: str
    generating: int
    cells: int


class Inbox:
    """The answers to one request. They wait here for as long as their reader takes."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        self.trace = current_trace()
        self.is_complete = False
        self.has_succeeded = False
        self.on_complete: Callable[[], None] = lambda: None
        self.on_answer: Callable[[object], None] = lambda _: None  # It is called before any read.
        self._cancel = cancel
        self._answers: deque[Any] = deque()
        self._arrival: asyncio.Future[None] | None = None

    async def next(self) -> Any:
        if self._answers and not len(self._answers) % ANSWERS_PER_TURN:
            await asyncio.sleep(0)
        while not self._answers:
            await self._next_arrival()
        answer = self._answers.popleft()
        if isinstance(answer, PunaError):
            raise answer
        return answer

    async def take_all(self) -> list[Any]:
        """Those that have come, once there is one. A fault is given, not raised."""
        while not self._answers:
            await self._next_arrival()
        answers, self._answers = self._answers, deque()
        return list(answers)

    def put(self, answer: object, is_last: bool) -> None:
        self._answers.append(answer)
        self.on_answer(answer)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)
        if is_last:
            self.has_succeeded = not isinstance(answer, PunaError)
            self._complete()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self.is_complete:
            self._cancel()
            self._complete()

    def _next_arrival(self) -> asyncio.Future[None]:
        self._arrival = asyncio.get_running_loop().create_future()
        return self._arrival

    def _complete(self) -> None:
        self.is_complete = True
        self.on_complete()


class Link(ABC):
    """To a child process, or to a model's replicas on a cluster."""

    life: asyncio.Task[None]  # ends when the other end is gone, and has freed its memory

    def __init__(self, label: str) -> None:
        self.label = label
        self.patience = 1.0  # times the hang timeout, for which it may seem to do nothing
        self._inboxes: dict[int, Inbox] = {}
        self._ids = itertools.count()
        self._death = ""

    @property
    @abstractmethod
    def is_alive(self) -> bool: ...

    @property
    @abstractmethod
    def place(self) -> str:
        """Where it runs, for the log."""

    @property
    def pid(self) -> int | None:
        """Of its process, while that runs on this machine."""
        return None

    @property
    def shares(self) -> list[ReplicaLoad]:
        """Empty unless it has replicas."""
        return []

    @property
    def death(self) -> str:
        """How it ended, with the tail of its log if that was not by `stop`. Empty until then."""
        return self._death

    def open(self, request: object) -> Inbox:
        """Send a request. Leaving the inbox's `with` block early cancels it."""
        if self._death:
            raise WorkerDiedError(self._death)
        request_id = next(self._ids)
        inbox = self._inboxes[request_id] = Inbox(lambda: self._cancel(request_id))
        self._send(request_id, request)
        return inbox

    async def call(self, request: object) -> Any:
        with self.open(request) as inbox:
            return await inbox.next()

    def tell(self, message: object) -> None:
        """Send something that has no answer."""
        self._send(next(self._ids), message)

    @abstractmethod
    def stop(self, reason: str) -> None:
        """End it at once. Open requests fail with `reason`."""

    @abstractmethod
    def retire(self, reason: str, farewell: object, seconds: float) -> None:
        """Fail open requests with `reason`, and give it time to exit at `farewell`."""

    @abstractmethod
    def _send(self, request_id: int, request: object) -> None: ...

    def _receive(self, request_id: int, answer: object, is_last: bool) -> None:
        if inbox := self._inboxes.get(request_id):
            if is_last:
                del self._inboxes[request_id]
            inbox.put(answer, is_last)

    def _cancel(self, request_id: int) -> None:
        del self._inboxes[request_id]
        self._send(request_id, Cancel())

    def _fail_requests(self, kind: type[PunaError] = WorkerDiedError) -> None:
        inboxes, self._inboxes = self._inboxes, {}
        for inbox in inboxes.values():
            inbox.put(kind(self._death), True)
