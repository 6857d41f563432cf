"""Has a model's worker score a text, at a lower priority than every other request."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from puna.catalog.catalog import Catalog
from puna.catalog.model import Model
from puna.config import Settings
from puna.errors import BadRequestError
from puna.ipc.link import Link
from puna.messages.score import (
    SCORING_CELLS,
    EndScoring,
    Interrupt,
    ScoreBatch,
    ScoredBatch,
    ScoringTask,
    StartScoring,
    WriteTokens,
    Written,
)
from puna.options import Options, merge_options, unknown_options
from puna.pool.loaded_models import Lease, LoadRequest
from puna.pool.pool import Pool
from puna.service.inference.load_request import LoadPlanner, with_vocabulary
from puna.util.scratch import scratch_in, sweep_scratch

_POLL_SECONDS = 0.03
# On a server that is never idle, a batch waits at most this many times as long as it takes to run.
_MAX_WAIT_RATIO = 9
_FIRST_BATCH_SECONDS = 0.5  # This is an estimate, used until a batch has been timed.


class LowPriority:
    """Pauses scoring while any model serves another request, even in the middle of a batch.

    Niceness would not do, because compute threads spin while they wait for each other.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = asyncio.Lock()  # It is fair, so several runs alternate.
        self._tasks: set[object] = set()
        self._batch_seconds = _FIRST_BATCH_SECONDS

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Mark this task as scoring, so that its leases do not count as other requests."""
        task = asyncio.current_task()
        self._tasks.add(task)
        try:
            yield
        finally:
            self._tasks.discard(task)

    async def next_batch(self, child: Link, key: int) -> ScoredBatch:
        async with self._lock:
            due = time.monotonic() + _MAX_WAIT_RATIO * self._batch_seconds
            while True:
                while self._is_anyone_served() and time.monotonic() < due:
                    await asyncio.sleep(_POLL_SECONDS)
                started = time.monotonic()
                if batch := await self._attempt(child, key, is_interruptible=started < due):
                    self._batch_seconds = time.monotonic() - started
                    return batch

    async def _attempt(
        self, child: Link, key: int, *, is_interruptible: bool
    ) -> ScoredBatch | None:
        with child.open(ScoreBatch(key)) as inbox:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS if is_interruptible else None):
                        return await inbox.next()
                if self._is_anyone_served():
                    child.tell(Interrupt(key))
                    is_interruptible = False

    def _is_anyone_served(self) -> bool:
        users = (user for loaded in self._pool.loaded_models for user in loaded.users)
        return any(user not in self._tasks for user in users)


@dataclass(slots=True)
class EvaluatedModel:
    options: Options
    load_request: LoadRequest
    warnings: list[str]

    @property
    def model(self) -> Model:
        return self.load_request.model

    def warn(self, *warnings: str) -> None:
        self.warnings += [warning for warning in warnings if warning not in self.warnings]


class ContextLimits(NamedTuple):
    usable: int  # A request with the same options would have this context.
    affordable: int  # There is memory to score a context of this length.


class Evaluator:
    def __init__(self, settings: Settings, catalog: Catalog, pool: Pool) -> None:
        self.folder = settings.home / "perplexity"
        self._is_on_a_cluster = bool(settings.ray_address)
        self._catalog = catalog
        self._pool = pool
        self._load_planner = LoadPlanner(settings)
        self._priority = LowPriority(pool)
        self._keys = itertools.count()
        sweep_scratch(self.folder)

    async def resolve(
        self, name: str, overrides: Mapping[str, Any], keep_alive: float | None
    ) -> EvaluatedModel:
        if self._is_on_a_cluster:  # The worker and the front must share scratch files.
            raise BadRequestError(
                "perplexity and the long check do not run on a cluster; "
                "use a server without --ray, which may share this one's store"
            )
        model = await self._catalog.describe(name)
        if model.header.is_embedder or not model.header.tensors:
            raise BadRequestError(f"{model.name} cannot be measured: it does not predict text")
        options = merge_options(model.recipe.parameters, overrides)
        await self._catalog.prepare(model)
        load_request = self._load_planner.load_request(model, options, keep_alive)
        # On a GPU, the layers must leave room for scoring's own KV cache.
        cells = load_request.engine.cells + max(load_request.placement.cells, SCORING_CELLS)
        load_request = replace(load_request, placement=replace(load_request.placement, cells=cells))
        return EvaluatedModel(options, load_request, [*model.repairs, *unknown_options(overrides)])

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with scratch_in(self.folder) as folder:
            yield folder

    async def load(self, target: EvaluatedModel) -> ContextLimits:
        async def measure(lease: Lease) -> ContextLimits:
            loaded = lease.loaded_model
            usable, _ = self._load_planner.context_length(target.model, target.options, loaded)
            # The last quarter is for the engine's own KV cache, and for the logits.
            return ContextLimits(usable, loaded.max_context_in_place * 3 // 4)

        lease, limits = await self._pool.lease(target.load_request, measure)
        lease.release_for_a_moment()
        return limits

    async def write_tokens(self, target: EvaluatedModel, request: WriteTokens) -> Written:
        written: Written = await with_vocabulary(
            target.model, self._pool, lambda worker: worker.call(request)
        )
        return written

    async def score(self, target: EvaluatedModel, task: ScoringTask) -> AsyncGenerator[ScoredBatch]:
        """Closing the generator stops the work."""
        with self._priority.joined():
            while task.chunks:
                lease, key = await self._start(target, task)
                at_first = task.chunks
                try:
                    # Each lease finishes at least one chunk, or two models could swap for ever.
                    while task.chunks and (
                        task.chunks == at_first or not lease.loaded_model.is_closed
                    ):
                        batch = await self._priority.next_batch(lease.worker.child, key)
                        task = _after(batch, task)
                        yield batch
                finally:
                    lease.worker.child.tell(EndScoring(key))
                    lease.release()

    async def _start(self, target: EvaluatedModel, task: ScoringTask) -> tuple[Lease, int]:
        async def start(lease: Lease) -> int:
            key, loaded_model = next(self._keys), lease.loaded_model
            loaded_model.num_ctx = loaded_model.num_ctx or task.length
            target.warn(*loaded_model.warnings_for(target.load_request))
            threads = target.options.threads or 0
            message = StartScoring(key, task, target.model.adapters, threads)
            try:
                await lease.worker.call(message)
            except BaseException:
                lease.worker.child.tell(EndScoring(key))
                raise
            return key

        return await self._pool.lease(target.load_request, start)


def _after(batch: ScoredBatch, task: ScoringTask) -> ScoringTask:
    ended = sum(score.start == task.edges[-2] for score in batch.scores)
    return replace(task, chunks=task.chunks[ended:])
