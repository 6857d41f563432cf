"""Gets a text scored by a model's worker, and keeps that out of the way of other requests."""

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
# A server that is never idle still gives a batch its turn, after this many times its length.
_PATIENCE = 9
_FIRST_BATCH_SECONDS = 0.5  # a guess


# Keeps scoring out of the way of other requests, to whichever model. Compute threads spin while
# they wait for each other, so two workers cannot share cores by niceness. Scoring stops instead, in
# the middle of a batch where llama.cpp can.
class LowPriority:
    def __init__(self, pool: Pool) -> None:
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


@dataclass(slots=True)
class EvaluatedModel:
    """A model to be measured."""

    options: Options
    load_request: LoadRequest
    warnings: list[str]

    @property
    def model(self) -> Model:
        return self.load_request.model

    def warn(self, *warnings: str) -> None:
        self.warnings += [warning for warning in warnings if warning not in self.warnings]


class ContextLimits(NamedTuple):
    usable: int  # the context that a request with the same options would have
    affordable: int  # the longest that there is memory to score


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

    async def subject(
        self, name: str, overrides: Mapping[str, Any], keep_alive: float | None
    ) -> EvaluatedModel:
        if self._is_on_a_cluster:  # a worker and the front share scratch files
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
        assert load_request.engine
        # On a GPU, layers must leave room for a second cache.
        cells = load_request.engine.cells + max(load_request.placement.cells, SCORING_CELLS)
        load_request = replace(load_request, placement=replace(load_request.placement, cells=cells))
        return EvaluatedModel(options, load_request, [*model.repairs, *unknown_options(overrides)])

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with scratch_in(self.folder) as folder:
            yield folder

    async def load(self, subject: EvaluatedModel) -> ContextLimits:
        async def measure_room(lease: Lease) -> ContextLimits:
            usable, _ = self._load_planner.context_length(
                subject.model, subject.options, lease.loaded_model
            )
            # The rest is for the engine's own cache, and for the logits.
            return ContextLimits(usable, lease.loaded_model.max_affordable_context * 3 // 4)

        lease, room = await self._pool.lease(subject.load_request, measure_room)
        lease.release_for_a_moment()
        return room

    async def write_tokens(self, subject: EvaluatedModel, request: WriteTokens) -> Written:
        written: Written = await with_vocabulary(
            subject.model, self._pool, lambda worker: worker.child.call(request)
        )
        return written

    async def score(
        self, subject: EvaluatedModel, assignment: ScoringTask
    ) -> AsyncGenerator[ScoredBatch]:
        """Closing the generator stops the work."""
        with self._priority.joined():
            while assignment.chunks:
                lease, key = await self._start(subject, assignment)
                at_first = assignment.chunks
                try:
                    # Each turn ends at least one chunk, or two models could swap for ever.
                    while assignment.chunks and (
                        assignment.chunks == at_first or not lease.loaded_model.is_closed
                    ):
                        batch = await self._priority.next_batch(lease.worker.child, key)
                        assignment = _after(batch, assignment)
                        yield batch
                finally:
                    lease.worker.child.tell(EndScoring(key))
                    lease.release()

    async def _start(self, subject: EvaluatedModel, assignment: ScoringTask) -> tuple[Lease, int]:
        async def start(lease: Lease) -> int:
            key, loaded_model = next(self._keys), lease.loaded_model
            loaded_model.num_ctx = loaded_model.num_ctx or assignment.length
            subject.warn(*loaded_model.warnings_for(subject.load_request))
            threads = subject.options.threads or 0
            request = StartScoring(key, assignment, subject.model.adapters, threads)
            try:
                await lease.worker.child.call(request)
            except BaseException:
                lease.worker.child.tell(EndScoring(key))
                raise
            return key

        return await self._pool.lease(subject.load_request, start)


def _after(batch: ScoredBatch, assignment: ScoringTask) -> ScoringTask:
    ended = sum(score.start == assignment.edges[-2] for score in batch.scores)
    return replace(assignment, chunks=assignment.chunks[ended:])
