"""Kills a child that hangs, but not one that is only slow.

A child hangs when its loop does not come round to a ping, and the process does no work meanwhile.
Either alone is normal: one step can take minutes, and an idle child does nothing. But threads that
wait for each other or for a GPU spin, so work without an answer is believed only for a time.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress

import psutil

from puna.errors import WorkerDiedError
from puna.ipc.link import Link
from puna.messages.base import Call

log = logging.getLogger(__name__)

_Ping = Call[object] | Callable[[], object]

_MIN_SHARE_OF_A_CORE = 0.02  # Answering requests about its state takes a child less than this.
# A process that waits for a core or a disk is only slow. But macOS calls a sleeping one running.
_WAITING_STATES = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) if psutil.LINUX else ()

# Checks are counted, not seconds, so that no child is killed because the machine was asleep.
_CHECKS_PER_TIMEOUT = 4
_SPINNING_TIMEOUTS = 10  # One operation of a large model can take a minute.


class ProcessActivity:
    """Tells whether a process is working. It raises psutil.Error once the process is gone."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._cpu_seconds, self._transfers = self._totals()

    @property
    def is_stopped(self) -> bool:
        return self._process.status() == psutil.STATUS_STOPPED

    def has_worked(self, seconds: float) -> bool:
        """Whether it has done any work since the last check, which was this long ago."""
        cpu_before, transfers_before = self._cpu_seconds, self._transfers
        self._cpu_seconds, self._transfers = self._totals()
        return (
            self._cpu_seconds - cpu_before >= _MIN_SHARE_OF_A_CORE * seconds
            or self._transfers != transfers_before
            or self._process.status() in _WAITING_STATES
        )

    def _totals(self) -> tuple[float, int]:
        times = self._process.cpu_times()
        transfers = getattr(self._process.memory_info(), "pageins", 0)  # macOS counts only these.
        with suppress(psutil.AccessDenied, AttributeError, NotImplementedError):
            counters = self._process.io_counters()
            transfers += counters.read_bytes + counters.write_bytes
        return times.user + times.system, transfers


def watch_for_hangs(child: Link, ping: _Ping, seconds: float) -> None:
    """Watch until the child ends. Its loop must answer `ping`. 0 seconds means no limit."""
    if 0 < seconds < math.inf:
        watch = asyncio.create_task(_watch(child, ping, seconds))
        child.life.add_done_callback(lambda _: watch.cancel())


async def _watch(child: Link, ping: _Ping, seconds: float) -> None:
    with suppress(WorkerDiedError, psutil.Error):
        while not (symptom := await _symptom(child, ping, seconds)):
            pass
        reason = f"{child.label} hung, and was killed: {symptom} (PUNA_HANG_TIMEOUT)"
        log.error("%s", reason)
        child.stop(reason)


async def _symptom(child: Link, ping: _Ping, seconds: float) -> str:
    """Describe the hang, or return an empty string as soon as a ping is answered."""
    activity, interval = (
        ProcessActivity(child.pid) if child.pid else None,
        seconds / _CHECKS_PER_TIMEOUT,
    )
    idle_checks = silent_checks = 0.0
    while idle_checks < _CHECKS_PER_TIMEOUT:
        with child.open(ping) as answers:
            await asyncio.sleep(interval)
            if answers.is_complete or not activity:
                return ""
        silent_checks += math.isfinite(child.timeout_factor)
        if not activity.has_worked(interval):
            idle_checks += 1 if activity.is_stopped else 1 / child.timeout_factor
        elif silent_checks < _SPINNING_TIMEOUTS * _CHECKS_PER_TIMEOUT:
            idle_checks = 0
        else:
            return f"it was busy, but made no progress for {_SPINNING_TIMEOUTS * seconds:g} s"
    return f"it neither answered nor worked for {seconds:g} s"
