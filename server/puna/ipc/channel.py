"""The pipe's format, which is length-prefixed pickles over a socket pair, and the child's end.

The front sends (id, request). The child sends lists of (id, payload, is_last), so that one message
can carry a step's events for every request. A payload that is an exception is raised in the front.
"""

import os
import pickle
import signal
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from puna.errors import PrivateError, PunaError

LENGTH = struct.Struct("<I")
_BACKLOG_BYTES = 32 * 1024
Answer = tuple[int, object, bool]


@dataclass(frozen=True, slots=True)
class Cancel:
    """Sent under the id of a request whose answers nobody wants any more."""


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


class Parent:
    """The front, as a child sees it. The child exits as soon as it finds the front gone."""

    def __init__(self) -> None:
        # systemd signals every process of a service. The front ends its children once it has
        # let their replies finish and their prompts be saved.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._socket = socket.socket(fileno=int(sys.argv[1]))
        self._socket.setblocking(True)
        self._sending = threading.Lock()

    def requests(self) -> Iterator[tuple[int, Any]]:
        stream = self._socket.makefile("rb")
        while True:
            try:
                (size,) = LENGTH.unpack(stream.read(LENGTH.size))
                request = pickle.loads(stream.read(size))
            except (OSError, EOFError, struct.error, pickle.UnpicklingError):
                _exit()
            yield request

    def send(self, answers: Sequence[Answer]) -> None:
        data = frame(answers)
        try:
            with self._sending:
                self._socket.sendall(data)
        except OSError:
            _exit()

    def limit_backlog(self) -> None:
        """Keep a fast child from running far ahead, as each answer waits behind all unread ones."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BACKLOG_BYTES)

    def answer(self, request_id: int, work: Callable[[], object]) -> None:
        """Send the result of `work`, or the error that it raises, as the last answer."""
        try:
            result = work()
        except Exception as error:
            result = as_puna_error(error)
        self.send([(request_id, result, True)])

    def serve(self, work: Callable[[Any, Callable[[object], None]], object]) -> None:
        """Answer each request on a new thread, so that this thread can notice the front go.

        `work` gets the request, and a function that sends answers before the last.
        """
        for request_id, request in self.requests():
            if not isinstance(request, Cancel):
                job = partial(work, request, partial(self._send_event, request_id))
                threading.Thread(target=self.answer, args=(request_id, job)).start()

    def _send_event(self, request_id: int, event: object) -> None:
        self.send([(request_id, event, False)])


def as_puna_error(error: Exception) -> PunaError:
    """Return an error that the front can unpickle, and log the traceback of an unexpected one."""
    if isinstance(error, PunaError):
        return error
    print_traceback(error)
    return PrivateError(f"{type(error).__name__}: {error}")


def print_traceback(error: Exception) -> None:
    """Print a traceback, but leave out a message that could quote a request."""
    is_plain = isinstance(error, OSError) or type(error) is PunaError
    frames = "".join(traceback.format_tb(error.__traceback__))
    ending = type(error).__name__ + (f": {error}" if is_plain else "")
    print(f"Traceback (most recent call last):\n{frames}{ending}", file=sys.stderr, flush=True)


def _exit() -> NoReturn:
    os._exit(0)  # Other threads may be deep inside llama.cpp, and hold nothing worth saving.
