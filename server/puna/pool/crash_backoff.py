"""Refuses for a while to load a model that keeps crashing."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from puna.errors import BusyError
from puna.messages.worker import Weights
from puna.pool.loaded_models import WorkerRequest

log = logging.getLogger(__name__)

_CRASH_LIMIT = 3
_FIRST_PAUSE_SECONDS = 5
_MAX_PAUSE_SECONDS = 300
_REMEMBERED_SECONDS = 900


@dataclass(slots=True)
class _Streak:
    request: WorkerRequest
    count: int = 0
    last_cause: str = ""
    last_at: float = 0
    pause: int = 0


class CrashBackoff:
    """Crashes count against a model as it is defined now, and against the options of its load.

    So a mended model starts afresh, and a ruinous adapter or num_gpu shuts nobody else out.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._streaks: list[_Streak] = []

    def record(self, request: WorkerRequest, cause: str) -> None:
        now = self._clock()
        self._streaks = [each for each in self._streaks if now - each.last_at < _REMEMBERED_SECONDS]
        if not (streak := self._streak_of(request)):
            self._streaks.append(streak := _Streak(request))
        streak.count, streak.last_cause, streak.last_at = streak.count + 1, cause, now
        if streak.count >= _CRASH_LIMIT:
            streak.pause = min(2 * streak.pause or _FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS)
            message = "%s has crashed %d times in a row, and rests for %d s"
            log.warning(message, request.name, streak.count, streak.pause)

    def forget(self, weights: Weights) -> None:
        own = weights.without_rope_overrides
        self._streaks = [
            each for each in self._streaks if each.request.weights.without_rope_overrides != own
        ]

    def last_cause(self, request: WorkerRequest, *, after: int) -> str:
        """Return why it last crashed, if it has crashed at least this often in a row."""
        streak = self._streak_of(request)
        return streak.last_cause if streak and streak.count >= after else ""

    def raise_if_backing_off(self, request: WorkerRequest) -> None:
        streak = self._streak_of(request)
        if streak and (left := math.ceil(streak.last_at + streak.pause - self._clock())) > 0:
            raise BusyError(
                f"{request.name} has crashed {streak.count} times in a row, and is not loaded "
                f"again for {left} s. The last time, {streak.last_cause}",
                retry_after=left,
            )

    def _streak_of(self, request: WorkerRequest) -> _Streak | None:
        return next((each for each in self._streaks if each.request == request), None)
