"""Keeps a model whose worker keeps crashing from being loaded again and again."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from puna.errors import BusyError
from puna.worker.messages import Weights

log = logging.getLogger(__name__)

_TOO_MANY = 3
_FIRST_PAUSE_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 300
_REMEMBERED_SECONDS = 900


@dataclass(frozen=True, slots=True)
class _Streak:
    count: int = 0
    cause: str = ""  # of the last
    last_at: float = 0
    pause: int = 0


class Crashes:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._streaks: dict[Weights, _Streak] = {}

    def note(self, name: str, weights: Weights, cause: str) -> None:
        now = self._clock()
        self._streaks = {
            key: streak
            for key, streak in self._streaks.items()
            if now - streak.last_at < _REMEMBERED_SECONDS
        }
        before = self._streaks.get(weights, _Streak())
        count, pause = before.count + 1, 0
        if count >= _TOO_MANY:
            pause = min(2 * before.pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            log.warning("%s has crashed %d times in a row, and rests for %d s", name, count, pause)
        self._streaks[weights] = _Streak(count, cause, now, pause)

    def forget(self, weights: Weights) -> None:
        self._streaks.pop(weights, None)

    def require_rested(self, name: str, weights: Weights) -> None:
        streak = self._streaks.get(weights)
        if streak and (left := math.ceil(streak.last_at + streak.pause - self._clock())) > 0:
            raise BusyError(
                f"{name} has crashed {streak.count} times in a row, and is not loaded again for "
                f"{left} s. The last time, {streak.cause}",
                retry_after=left,
            )
