"""Tells a child that hangs from one that is slow, and kills the first kind.

A child hangs when its loop does not come round to a ping, and the process does no work meanwhile.
Either alone is normal: one step can take minutes, and an idle child does nothing.
"""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from puna.errors import WorkerDiedError
from puna.worker.link import Link

log = logging.getLogger(__name__)

# Looks are counted, and not seconds, so that a machine that was paused costs no child.
_LOOKS = 4
_LEAST_SHARE_OF_A_CORE = 0.02  # more than its other threads take to answer for its state


@dataclass(frozen=True, slots=True)
class _Effort:
    cpu_seconds: float
    disk_bytes: int


def watch_for_hangs(
    child: Link, ping: object, seconds: float, is_excused: Callable[[], bool] = lambda: False
) -> None:
    """Until the child ends. `ping` is a request that its loop answers; 0 seconds is no limit."""
    if 0 < seconds < math.inf:
        watch = asyncio.create_task(_Watchdog(child, ping, seconds, is_excused).watch())
        child.life.add_done_callback(lambda _: watch.cancel())


@dataclass(frozen=True, slots=True)
class _Watchdog:
    child: Link
    ping: object
    seconds: float
    is_excused: Callable[[], bool]

    async def watch(self) -> None:
        with suppress(WorkerDiedError, psutil.Error):
            while True:
                await asyncio.sleep(self.seconds / _LOOKS)
                if self.child.pid and await self._hangs(psutil.Process(self.child.pid)):
                    break
            reason = (
                f"{self.child.label} hung, and was killed: it neither answered nor worked for "
                f"{self.seconds:g} s (PUNA_HANG_TIMEOUT)"
            )
            log.error("%s", reason)
            self.child.stop(reason)

    async def _hangs(self, process: psutil.Process) -> bool:
        """False as soon as it answers."""
        efforts = deque([_effort_of(process)], maxlen=_LOOKS + 1)
        with self.child.open(self.ping) as answers:
            while len(efforts) <= _LOOKS or self._has_worked(efforts[0], efforts[-1]):
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.seconds / _LOOKS):
                        await answers.next()
                    return False
                if self.is_excused() or process.status() == psutil.STATUS_DISK_SLEEP:
                    efforts.clear()
                efforts.append(_effort_of(process))
            return not answers.is_complete

    def _has_worked(self, before: _Effort, after: _Effort) -> bool:
        share = (after.cpu_seconds - before.cpu_seconds) / self.seconds
        return share >= _LEAST_SHARE_OF_A_CORE or after.disk_bytes != before.disk_bytes


def _effort_of(process: psutil.Process) -> _Effort:
    times, disk_bytes = process.cpu_times(), 0
    with suppress(psutil.AccessDenied, AttributeError, NotImplementedError):  # not every system
        counters = process.io_counters()
        disk_bytes = counters.read_bytes + counters.write_bytes
    return _Effort(times.user + times.system, disk_bytes)
