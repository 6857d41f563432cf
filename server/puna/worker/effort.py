"""Whether a process that says nothing is working."""

from contextlib import suppress

import psutil

_LEAST_SHARE_OF_A_CORE = 0.02  # more than its other threads take to answer for its state
# One that waits for a core or a disk is slow. macOS calls even a sleeping process running.
_HELD_UP = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) if psutil.LINUX else ()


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
