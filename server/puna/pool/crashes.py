"""Keeps a model whose worker keeps crashing from being loaded again and again."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from puna.errors import BusyError
from puna.pool.residents import Booking, Model
from puna.worker.messages import Weights

log = logging.getLogger(__name__)

_TOO_MANY = 3
_FIRST_PAUSE_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 300
_REMEMBERED_SECONDS = 900


@dataclass(slots=True)
class _Streak(Generic[Model]):
    booking: Booking[Model]
    count: int = 0
    cause: str = ""  # of the last
    last_at: float = 0
    pause: int = 0


class Crashes(Generic[Model]):
    """Crashes count against a model as it is defined now, and against the options of its load.

    So a mended model starts afresh, and a ruinous adapter or num_gpu shuts nobody else out.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._streaks: list[_Streak[Model]] = []

    def note(self, booking: Booking[Model], cause: str) -> None:
        now = self._clock()
        self._streaks = [each for each in self._streaks if now - each.last_at < _REMEMBERED_SECONDS]
        if not (streak := self._streak_of(booking)):
            self._streaks.append(streak := _Streak(booking))
        streak.count, streak.cause, streak.last_at = streak.count + 1, cause, now
        if streak.count >= _TOO_MANY:
            streak.pause = min(2 * streak.pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            message = "%s has crashed %d times in a row, and rests for %d s"
            log.warning(message, booking.name, streak.count, streak.pause)

    def forget(self, weights: Weights) -> None:
        own = weights.unstretched
        self._streaks = [each for each in self._streaks if each.booking.weights.unstretched != own]

    def require_rested(self, booking: Booking[Model]) -> None:
        streak = self._streak_of(booking)
        if streak and (left := math.ceil(streak.last_at + streak.pause - self._clock())) > 0:
            raise BusyError(
                f"{booking.name} has crashed {streak.count} times in a row, and is not loaded "
                f"again for {left} s. The last time, {streak.cause}",
                retry_after=left,
            )

    def _streak_of(self, booking: Booking[Model]) -> _Streak[Model] | None:
        return next((each for each in self._streaks if each.booking.loads_as(booking)), None)
