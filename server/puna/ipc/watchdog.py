"""Tells a child that hangs from one that is slow, and kills the first kind.

A child hangs when its loop does not come round to a ping, and the process does no work meanwhile.
Either alone is normal: one step can take minutes, and an idle child does nothing. But threads that
wait for each other or for a GPU spin, so work without an answer is believed only for a time.
"""

import asyncio
import logging
import math
from contextlib import suppress

import psutil

from puna.errors import WorkerDiedError
from puna.ipc.link import Link

log = logging.getLogger(__name__)

_LEAST_SHARE_OF_A_CORE = 0.02  # more than its other threads take to answer for its state
# One that waits for a core or a disk is slow. macOS calls even a sleeping process running.
_HELD_UP = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) if psutil.LINUX else ()

# Looks are counted, and not seconds, so that a machine that was asleep costs no child.
_LOOKS = 4
_SPINNING_PATIENCE = 10  # timeouts, as one operation of a large model can take a minute


class ProcessActivity:
    """Raises psutil.Error once the process is gone."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._cpu_seconds, self._transfers = self._totals()

    @property
    def is_stopped(self) -> bool:
        return self._process.status() == psutil.STATUS_STOPPED

    def has_gone_on(self, seconds: float) -> bool:
        """Since the last look, which was this long ago."""
        cpu_before, transfers_before = self._cpu_seconds, self._transfers
        self._cpu_seconds, self._transfers = self._totals()
        return (
            self._cpu_seconds - cpu_before >= _LEAST_SHARE_OF_A_CORE * seconds
            or self._transfers != transfers_before
            or self._process.status() in _HELD_UP
        )

    def _totals(self) -> tuple[float, int]:
        times = self._process.cpu_times()
        transfers = getattr(self._process.memory_info(), "pageins", 0)  # all that macOS counts
        with suppress(psutil.AccessDenied, AttributeError, NotImplementedError):
            counters = self._process.io_counters()
            transfers += counters.read_bytes + counters.write_bytes
        return times.user + times.system, transfers


def watch_for_hangs(child: Link, ping: object, seconds: float) -> None:
    """Until the child ends. `ping` is a request that its loop answers; 0 seconds is no limit."""
    if 0 < seconds < math.inf:
        watch = asyncio.create_task(_watch(child, ping, seconds))
        child.life.add_done_callback(lambda _: watch.cancel())


async def _watch(child: Link, ping: object, seconds: float) -> None:
    with suppress(WorkerDiedError, psutil.Error):
        while not (symptom := await _symptom(child, ping, seconds)):
            pass
        reason = f"{child.label} hung, and was killed: {symptom} (PUNA_HANG_TIMEOUT)"
        log.error("%s", reason)
        child.stop(reason)


async def _symptom(child: Link, ping: object, seconds: float) -> str:
    """Empty at the first look that finds an answer."""
    activity, interval = ProcessActivity(child.pid) if child.pid else None, seconds / _LOOKS
    idle_looks = silent_looks = 0.0
    while idle_looks < _LOOKS:
        with child.open(ping) as answers:
            await asyncio.sleep(interval)
            if answers.is_complete or not activity:
                return ""
        silent_looks += math.isfinite(child.patience)
        if not activity.has_gone_on(interval):
            idle_looks += 1 if activity.is_stopped else 1 / child.patience
        elif silent_looks < _SPINNING_PATIENCE * _LOOKS:
            idle_looks = 0
        else:
            return f"it was busy, but made no progress for {_SPINNING_PATIENCE * seconds:g} s"
    return f"it neither answered nor worked for {seconds:g} s"
