"""Chooses how many compute threads the machine has room for, beside other programs.

The threads wait for each other hundreds of times a step, so one that shares its core holds up all.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

_WINDOW_SECONDS = 0.4  # The load is averaged over this much compute time.
_PAUSE_SECONDS = 0.2  # After a pause this long, the last measurement is stale.
_TOLERATED_CORES = 0.4  # The front and its clients take part of a core.
_LOG_INTERVAL_SECONDS = 600


def spare_seconds() -> float:
    """A clock that advances, each second, by the logical cores that no other process used."""
    import psutil  # The import is deferred, to keep it out of a worker's start.

    cores = []
    with suppress(OSError, psutil.Error):
        cores = psutil.cpu_times(percpu=True)
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    # Niced work is left out, as it gives way.
    used = sum(core.user + core.system for number, core in enumerate(cores) if number in usable)
    return len(usable) * time.monotonic() - used + time.process_time()


class ThreadBudget:
    def __init__(self, limit: int, spare_seconds: Callable[[], float] = spare_seconds) -> None:
        self._limit = self._threads = limit
        self._spare_seconds = spare_seconds
        self._spare_at_measure: float | None = None
        self._last_start = self._last_end = self._logged = -float("inf")
        self._worked = 0.0  # This is the compute time since the last measurement.

    def threads_at(self, now: float) -> int:
        """The thread count for a batch that is about to start."""
        if now - self._last_end > _PAUSE_SECONDS:
            self._threads, self._worked, self._spare_at_measure = self._limit, 0, None
        elif self._limit > 1 and self._worked >= _WINDOW_SECONDS:
            self._measure(now)
        self._last_start = now
        return self._threads

    def note_work_until(self, now: float) -> None:
        self._worked += now - self._last_start
        self._last_end = now

    def _measure(self, now: float) -> None:
        spare = self._spare_seconds()
        if self._spare_at_measure is not None:
            # Only compute time counts: what a client does between batches holds up no thread.
            cores = (spare - self._spare_at_measure) / self._worked
            self._threads = min(max(int(cores + _TOLERATED_CORES), 1), self._limit)
        self._worked, self._spare_at_measure = 0, spare
        if self._threads < self._limit and now - self._logged > _LOG_INTERVAL_SECONDS:
            self._logged = now
            print(
                f"using {self._threads} of {self._limit} threads, while other processes are busy",
                file=sys.stderr,
                flush=True,
            )
