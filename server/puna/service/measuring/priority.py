"""Keeps scoring out of the way of other requests, to whichever model.

Compute threads spin while they wait for each other, so two workers cannot share cores by niceness.
Scoring stops instead, in the middle of a batch where llama.cpp can.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from puna.pool.leasing import Pool
from puna.scores import ScoredBatch
from puna.service.catalog import Model
from puna.worker.link import Link
from puna.worker.scoring_messages import Interrupt, ScoreBatch

_POLL_SECONDS = 0.03
# A server that is never idle still gives a batch its turn, after this many times its length.
_PATIENCE = 9
_FIRST_BATCH_SECONDS = 0.5  # a guess


class LowPriority:
    def __init__(self, pool: Pool[Model]) -> None:
        self._pool = pool
        self._turn = asyncio.Lock()  # which is fair, so several runs alternate
        self._tasks: set[object] = set()
        self._batch_seconds = _FIRST_BATCH_SECONDS

    @contextmanager
    def joined(self) -> Iterator[None]:
        """This task's leases are no reason for anyone to wait."""
        task = asyncio.current_task()
        self._tasks.add(task)
        try:
            yield
        finally:
            self._tasks.discard(task)

    async def next_batch(self, child: Link, key: int) -> ScoredBatch:
        async with self._turn:
            due = time.monotonic() + _PATIENCE * self._batch_seconds
            while True:
                while self._is_anyone_served() and time.monotonic() < due:
                    await asyncio.sleep(_POLL_SECONDS)
                started = time.monotonic()
                if batch := await self._attempt(child, key, may_give_way=started < due):
                    self._batch_seconds = time.monotonic() - started
                    return batch

    async def _attempt(self, child: Link, key: int, *, may_give_way: bool) -> ScoredBatch | None:
        with child.open(ScoreBatch(key)) as inbox:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS if may_give_way else None):
                        batch: ScoredBatch | None = await inbox.next()
                        return batch
                if self._is_anyone_served():
                    child.tell(Interrupt(key))
                    may_give_way = False

    def _is_anyone_served(self) -> bool:
        loaded_models = self._pool.loaded_models
        return any(
            user not in self._tasks for loaded_model in loaded_models for user in loaded_model.users
        )
