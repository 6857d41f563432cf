"""Keeps a fast job from flooding its client with reports."""

import math
import time
from collections.abc import Callable

from puna.types import Progress

ProgressCallback = Callable[[Progress], None]

_SECONDS_BETWEEN_REPORTS = 0.1


def throttled(report: ProgressCallback) -> ProgressCallback:
    """Passes on ten reports a second, and every report that finishes an item."""
    last_sent = -math.inf

    def send(progress: Progress) -> None:
        nonlocal last_sent
        now = time.monotonic()
        if progress.completed == progress.total or now - last_sent >= _SECONDS_BETWEEN_REPORTS:
            last_sent = now
            report(progress)

    return send
