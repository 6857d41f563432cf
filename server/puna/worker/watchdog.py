"""Tells a child that hangs from one that is slow, and kills the first kind.

A child hangs when its loop does not come round to a ping, and the process does no work meanwhile.
Either alone is normal: one step can take minutes, and an idle child does nothing.
"""

import asyncio
import logging
import math
from contextlib import suppress

import psutil

from puna.errors import WorkerDiedError
from puna.worker.effort import Effort
from puna.worker.link import Link

log = logging.getLogger(__name__)

# Looks are counted, and not seconds, so that a machine that was asleep costs no child.
_LOOKS = 4


def watch_for_hangs(child: Link, ping: object, seconds: float) -> None:
    """Until the child ends. `ping` is a request that its loop answers; 0 seconds is no limit."""
    if 0 < seconds < math.inf:
        watch = asyncio.create_task(_watch(child, ping, seconds))
        child.life.add_done_callback(lambda _: watch.cancel())


async def _watch(child: Link, ping: object, seconds: float) -> None:
    with suppress(WorkerDiedError, psutil.Error):
        while not await _hangs(child, ping, seconds / _LOOKS):
            pass
        reason = (
            f"{child.label} hung, and was killed: it neither answered nor worked for "
            f"{seconds:g} s (PUNA_HANG_TIMEOUT)"
        )
        log.error("%s", reason)
        child.stop(reason)


async def _hangs(child: Link, ping: object, interval: float) -> bool:
    """False at the first look that finds an answer."""
    effort, idle_looks = Effort(child.pid) if child.pid else None, 0.0
    with child.open(ping) as answers:
        while idle_looks < _LOOKS:
            await asyncio.sleep(interval)
            if answers.is_complete or not effort:
                return False
            if effort.has_gone_on(interval):
                idle_looks = 0
            else:
                idle_looks += 1 if effort.is_stopped else 1 / child.patience
    return True
