"""The reports of a long job, and a limit on how often they come."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

_SECONDS_BETWEEN_REPORTS = 0.1


@dataclass(frozen=True, slots=True)
class Progress:
    """One line of a long job's report. `digest` names the item that the counts are about."""

    status: str
    digest: str | None = None
    total: int | None = None
    completed: int | None = None


ProgressCallback = Callable[[Progress], None]


def throttled(report: ProgressCallback) -> ProgressCallback:
    """Pass on ten reports a second, and every report that finishes an item."""
    last_sent = -math.inf

    def send(progress: Progress) -> None:
        nonlocal last_sent
        now = time.monotonic()
        if progress.completed == progress.total or now - last_sent >= _SECONDS_BETWEEN_REPORTS:
            last_sent = now
            report(progress)

    return send
