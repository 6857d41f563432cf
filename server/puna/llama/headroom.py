"""How many compute threads the machine has room for, beside other programs.

The threads wait for each other hundreds of times a step, so one that shares its core holds up all.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

_WINDOW_SECONDS = 0.4  # of work, over which the load is averaged
_PAUSE_SECONDS = 0.2  # after which what was seen says nothing
_TOLERATED_CORES = 0.4  # the front and its clients take some of one
_QUIET_SECONDS = 600  # between two lines in the log


def spare_seconds() -> float:
    """A clock that advances, each second, by the logical cores that no other process used."""
    import psutil  # not at the top: a worker's start is on the way to a first token

    cores = []
    with suppress(OSError, psutil.Error):
        cores = psutil.cpu_times(percpu=True)
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    # Niced work is left out, as it gives way.
    used = sum(core.user + core.system for number, core in enumerate(cores) if number in usable)
    return len(usable) * time.monotonic() - used + time.process_time()


class ThreadBudget:
    def __init__(self, most: int, spare_seconds: Callable[[], float] = spare_seconds) -> None:
        self._most = self._threads = most
        self._spare_seconds = spare_seconds
        self._spare_at_look: float | None = None
        self._last_start = self._last_end = self._logged = -float("inf")
        self._worked = 0.0  # seconds, since the last look

    def threads_at(self, now: float) -> int:
        """For a batch that is about to start."""
        if now - self._last_end > _PAUSE_SECONDS:
            self._threads, self._worked, self._spare_at_look = self._most, 0, None
        elif self._most > 1 and self._worked >= _WINDOW_SECONDS:
            self._look(now)
        self._last_start = now
        return self._threads

    def note_work_until(self, now: float) -> None:
        self._worked += now - self._last_start
        self._last_end = now

    def _look(self, now: float) -> None:
        spare = self._spare_seconds()
        if self._spare_at_look is not None:
            # Over our own time alone: what a client does between two batches holds up no thread.
            cores = (spare - self._spare_at_look) / self._worked
            self._threads = min(max(int(cores + _TOLERATED_CORES), 1), self._most)
        self._worked, self._spare_at_look = 0, spare
        if self._threads < self._most and now - self._logged > _QUIET_SECONDS:
            self._logged = now
            print(
                f"using {self._threads} of {self._most} threads, while other processes are busy",
                file=sys.stderr,
                flush=True,
            )
