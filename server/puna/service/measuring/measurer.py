"""Gets a text scored by a model's worker, which it holds only while nobody needs its place."""

import itertools
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from puna.config import Settings
from puna.disk.scratch import scratch_in, sweep_scratch
from puna.errors import BadRequestError
from puna.options import Options, merge_options, unknown_options
from puna.pool.leasing import Pool
from puna.pool.residents import Lease, LoadRequest
from puna.scores import SCORING_CELLS, ScoredBatch, ScoringTask
from puna.service.booking import LoadPlanner
from puna.service.catalog import Catalog, Model
from puna.service.measuring.priority import LowPriority
from puna.service.vocabularies import with_vocabulary
from puna.worker.scoring_messages import EndScoring, StartScoring, WriteTokens, Written


@dataclass(slots=True)
class EvaluatedModel:
    """A model to be measured."""

    options: Options
    load_request: LoadRequest[Model]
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
    def __init__(self, settings: Settings, catalog: Catalog, pool: Pool[Model]) -> None:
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
        async def measure_room(lease: Lease[Model]) -> ContextLimits:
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

    async def _start(
        self, subject: EvaluatedModel, assignment: ScoringTask
    ) -> tuple[Lease[Model], int]:
        async def start(lease: Lease[Model]) -> int:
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
