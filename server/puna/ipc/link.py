"""The front's end of a message link: many requests at once, each with its own answers."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from puna.errors import PunaError, WorkerDiedError
from puna.ipc.channel import Cancel
from puna.messages.base import Call
from puna.tracing import current_trace

# After this many answers, the event loop gets a turn. A fast model would otherwise keep every
# other request waiting.
ANSWERS_PER_TURN = 128

AnswerT = TypeVar("AnswerT")


@dataclass(frozen=True, slots=True)
class ReplicaLoad:
    """One replica's part of a model's work."""

    node: str
    active_requests: int
    cells: int


class Inbox(Generic[AnswerT]):
    """The answers to one request. They wait here for as long as their reader takes."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        self.trace = current_trace()
        self.is_complete = False
        self.has_succeeded = False
        self.on_complete: Callable[[], None] = lambda: None
        self.on_answer: Callable[[object], None] = lambda _: None  # It is called on arrival.
        self._cancel = cancel
        self._answers: deque[AnswerT | PunaError] = deque()
        self._arrival: asyncio.Future[None] | None = None

    async def next(self) -> AnswerT:
        if self._answers and not len(self._answers) % ANSWERS_PER_TURN:
            await asyncio.sleep(0)
        while not self._answers:
            await self._next_arrival()
        answer = self._answers.popleft()
        if isinstance(answer, PunaError):
            raise answer
        return answer

    async def take_all(self) -> list[AnswerT | PunaError]:
        """Wait for an answer, and return all that have come. An error is returned, not raised."""
        while not self._answers:
            await self._next_arrival()
        answers, self._answers = self._answers, deque()
        return list(answers)

    def put(self, answer: AnswerT | PunaError, is_last: bool) -> None:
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
    """A link to a child process, or to a model's replicas on a cluster."""

    life: asyncio.Task[None]  # It ends when the other end is gone, and has freed its memory.

    def __init__(self, label: str) -> None:
        self.label = label
        self.timeout_factor = 1.0  # It may seem idle for this many hang timeouts.
        self._inboxes: dict[int, Inbox[Any]] = {}
        self._ids = itertools.count()
        self._death = ""

    @property
    @abstractmethod
    def is_alive(self) -> bool: ...

    @property
    @abstractmethod
    def place(self) -> str:
        """Say where the other end runs, for the log."""

    @property
    def pid(self) -> int | None:
        """The id of its process, while that runs on this machine."""
        return None

    @property
    def replica_loads(self) -> list[ReplicaLoad]:
        """The load on each of its replicas. A child process has none."""
        return []

    @property
    def death(self) -> str:
        """How it ended, with the tail of its log unless it was stopped. It is empty until then."""
        return self._death

    def open(self, request: Call[AnswerT] | Callable[[], AnswerT]) -> Inbox[AnswerT]:
        """Send a request. Leaving the inbox's `with` block early cancels it.

        Only the template sandbox takes a function, which it calls.
        """
        if self._death:
            raise WorkerDiedError(self._death)
        request_id = next(self._ids)
        inbox: Inbox[AnswerT] = Inbox(lambda: self._cancel(request_id))
        self._inboxes[request_id] = inbox
        self._send(request_id, request)
        return inbox

    async def call(self, request: Call[AnswerT] | Callable[[], AnswerT]) -> AnswerT:
        with self.open(request) as inbox:
            return await inbox.next()

    def tell(self, message: object) -> None:
        """Send something that has no answer."""
        self._send(next(self._ids), message)

    @abstractmethod
    def stop(self, reason: str) -> None:
        """End it at once. Open requests fail with `reason`."""

    @abstractmethod
    def retire(self, reason: str, exit_request: object, seconds: float) -> None:
        """Fail open requests with `reason`, send `exit_request`, and allow time to obey it."""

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

    def _fail_requests(self, error_type: type[PunaError] = WorkerDiedError) -> None:
        inboxes, self._inboxes = self._inboxes, {}
        for inbox in inboxes.values():
            inbox.put(error_type(self._death), True)
