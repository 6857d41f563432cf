"""How far a measurement has come, and how long the rest will take."""

import time
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EvalProgress:
    """Counts are of tokens, over all the models. The estimate is that of `model` so far."""

    model: str
    completed: int
    total: int
    seconds_left: float | None
    perplexity: float | None
    standard_error: float | None


class Eta:
    """By the clock, so that it counts loads, and the time given to other requests."""

    def __init__(self, completed: int, total: int) -> None:
        self.total = total
        self._at_first = completed
        self._started = time.monotonic()

    def seconds_left(self, completed: int) -> float | None:
        if completed <= self._at_first:
            return None
        seconds_each = (time.monotonic() - self._started) / (completed - self._at_first)
        return round(seconds_each * (self.total - completed), 1)
