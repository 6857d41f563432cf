"""The front's end of a child process: starting it, relaying its log, and ending it."""

import asyncio
import contextlib
import fcntl
import logging
import math
import os
import pickle
import signal
import socket
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import psutil

from puna.ipc.channel import LENGTH, frame
from puna.ipc.link import ANSWERS_PER_TURN, Link
from puna.ipc.watchdog import ProcessActivity
from puna.tracing import Trace

# The manual tells users to filter on this name.
relayed_log = logging.getLogger("puna.worker.child_log")

log = logging.getLogger(__name__)

_SET_SIGNAL: int | None = getattr(fcntl, "F_SETSIG", None)  # Only Linux has it.

_TRACEBACK_OPENING = "Traceback (most recent call last):"
_TRACEBACK_LINKS = (
    "During handling of the above exception",
    "The above exception was the direct cause",
)
_MAX_TRACEBACK_LINES = 200

_LOG_TAIL_LINES = 8
_FROZEN_SECONDS = 3
_HINTS: dict[int, str] = {
    signal.SIGKILL: ", perhaps for lack of memory",
    signal.SIGILL: ", perhaps as llama.cpp was built for a newer processor",
}


class Lifeline:
    """A pipe whose closing makes the kernel kill a child, however the front has ended.

    A child exits by itself when its socket closes, but one that is stopped or hung cannot notice.
    Unlike PR_SET_PDEATHSIG, this holds before the child has run any code, and is tied to no thread.
    """

    def __init__(self) -> None:
        self.childs_end, self._own_end = os.pipe()

    @property
    def spawn_options(self) -> dict[str, Any]:
        """Both options keep Ctrl-C from the child, as the front ends its children in order."""
        if _SET_SIGNAL:
            return {"start_new_session": True}
        # A stopped process is hung up on when its group loses its last parent in the session.
        return {"preexec_fn": os.setpgrp}

    def attach(self, pid: int) -> None:
        if _SET_SIGNAL:
            fcntl.fcntl(self.childs_end, fcntl.F_SETOWN, pid)
            fcntl.fcntl(self.childs_end, _SET_SIGNAL, signal.SIGKILL)
            fcntl.fcntl(self.childs_end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        os.close(self.childs_end)
        os.close(self._own_end)


class ChildLog:
    """Relays a child's output: each line is a log record, but a whole traceback is one error."""

    def __init__(self) -> None:
        self._traceback: list[str] = []

    def write(self, label: str, line: str, trace: Trace | None) -> None:
        if line == _TRACEBACK_OPENING or self._traceback:
            self._traceback.append(line)
            # Its frames are indented, and the exception that follows them is not.
            if (
                not (line == _TRACEBACK_OPENING or line[0].isspace())
                or len(self._traceback) > _MAX_TRACEBACK_LINES
            ):
                lines, self._traceback = self._traceback, []
                relayed_log.error("%s: %s", label, line, extra={"trace": trace, "traceback": lines})
        elif not line.startswith(_TRACEBACK_LINKS):
            relayed_log.info("%s: %s", label, line.strip(), extra={"trace": trace})


class Child(Link, asyncio.Protocol):
    """A process that starts at once. Requests may be opened before it is up."""

    def __init__(
        self, module: str, label: str, environment: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(label)
        self._environment = {**os.environ, **(environment or {})}
        for secret in ("PUNA_API_KEY", "RAY_AUTH_TOKEN"):  # Children parse untrusted models.
            self._environment.pop(secret, None)
        self.exit_code: int | None = None
        self._received = bytearray()
        self._is_reading_paused = False
        self._unsent: list[bytes] = []
        self._transport: asyncio.Transport | None = None
        self._process: asyncio.subprocess.Process | None = None
        self._log_tail: deque[str] = deque(maxlen=_LOG_TAIL_LINES)
        self._stop_reason = ""
        self._exit_timer: asyncio.Task[None] | None = None
        self._disconnected = asyncio.Event()
        self.life = asyncio.create_task(self._live(module))

    @property
    def is_alive(self) -> bool:
        return not (self._death or self._stop_reason or self._disconnected.is_set())

    @property
    def is_retired(self) -> bool:
        return self._exit_timer is not None

    @property
    def place(self) -> str:
        return f"as process {self.pid}"

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process and self.exit_code is None else None

    def stop(self, reason: str) -> None:
        """Kill the process; `life` ends when it is gone. Open requests fail with `reason`."""
        self._stop_reason = self._stop_reason or reason
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    def retire(self, reason: str, exit_request: object, seconds: float) -> None:
        self._death = self._stop_reason = reason
        self._fail_requests()
        self.tell(exit_request)
        self._exit_timer = asyncio.create_task(self._kill_if_late(seconds))

    def data_received(self, data: bytes) -> None:
        self._received += data
        if not self._is_reading_paused:
            self._deliver()

    def connection_lost(self, _error: Exception | None) -> None:
        self._disconnected.set()

    def _deliver(self) -> None:
        """Deliver one turn's answers. Reading pauses for the rest, which slows the child."""
        received, count = self._received, 0
        while len(received) >= LENGTH.size and count < ANSWERS_PER_TURN:
            end = LENGTH.size + LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            answers = pickle.loads(received[LENGTH.size : end])
            del received[:end]
            count += len(answers)
            for request_id, answer, is_last in answers:
                self._receive(request_id, answer, is_last)
        assert self._transport
        if count >= ANSWERS_PER_TURN:
            self._is_reading_paused = True
            self._transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._deliver)
        elif self._is_reading_paused:
            self._is_reading_paused = False
            self._transport.resume_reading()

    def _send(self, request_id: int, request: object) -> None:
        data = frame((request_id, request))
        if self._transport is None:
            self._unsent.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)

    async def _kill_if_late(self, seconds: float) -> None:
        """Kill the process after this long, or sooner if it has stopped working."""
        with contextlib.suppress(psutil.Error):
            activity = ProcessActivity(self.pid) if self.pid else None
            for _ in range(math.ceil(seconds / _FROZEN_SECONDS)):
                if (await asyncio.wait([self.life], timeout=_FROZEN_SECONDS))[0]:
                    return
                if not (activity and activity.has_worked(_FROZEN_SECONDS)):
                    break
            log.warning("%s did not exit in time, and was killed", self.label)
            self.stop(self._stop_reason)

    async def _live(self, module: str) -> None:
        try:
            with contextlib.closing(Lifeline()) as lifeline:
                self.exit_code = await self._run(module, lifeline)
            self._death = self._stop_reason or self._describe_death(self.exit_code)
        except OSError as error:
            self._death = f"{self.label} could not start: {error}"
        if not self._stop_reason:
            log.error("%s", self._death, extra={"trace": self._sole_trace()})
        self._fail_requests()

    async def _run(self, module: str, lifeline: Lifeline) -> int:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            self._process = process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", module, str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                env=self._environment,
                pass_fds=[theirs.fileno(), lifeline.childs_end],
                **lifeline.spawn_options,
            )
            on_failure.pop_all()
        with contextlib.suppress(OSError):  # It has ended already, or a sandbox lacks the call.
            lifeline.attach(process.pid)
        if self._stop_reason:
            self.stop(self._stop_reason)
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=ours)
        self._transport.writelines(self._unsent)
        self._unsent.clear()
        assert process.stdout is not None
        await self._relay_log(process.stdout)
        await self._disconnected.wait()  # Its last answers may still be on their way.
        return await process.wait()

    async def _relay_log(self, stream: asyncio.StreamReader) -> None:
        relay = ChildLog()
        while not stream.at_eof():
            with contextlib.suppress(ValueError):  # The line is too long to be worth keeping.
                if line := (await stream.readline()).decode(errors="replace").rstrip():
                    self._log_tail.append(line.strip()[:500])
                    relay.write(self.label, line, self._sole_trace())

    def _sole_trace(self) -> Trace | None:
        """The trace of its one open request. With several, none can be named as the cause."""
        traces = {each.trace for each in self._inboxes.values()}
        live = [trace for trace in traces if trace and trace.is_open]
        return live[0] if len(live) == 1 else None

    def _describe_death(self, code: int) -> str:
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        hint = _HINTS.get(-code, "")
        tail = "; its log ends: " + " | ".join(self._log_tail) if self._log_tail else ""
        return f"{self.label} died ({how}){hint}{tail}"
