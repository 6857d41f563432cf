"""The runner that generates text: it hands requests to the engine, and steps it."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

from puna.engine.engine import Engine
from puna.engine.sequence import Events, Sequence
from puna.engine.vision import PlacedTile
from puna.ipc.channel import Cancel
from puna.llama.footprint import dry_needs, footprint
from puna.llama.model import LlamaModel
from puna.messages.generate import (
    CompileGrammar,
    ContextFull,
    Delta,
    Finish,
    Generation,
    KvDemand,
    LayOutImages,
    Shift,
)
from puna.messages.sizes import Footprint, MemoryNeeds
from puna.messages.worker import (
    ClearCache,
    CountCells,
    Keep,
    KvGrant,
    LimitSnapshots,
    ListSlots,
    LoadModel,
    Retire,
)
from puna.worker.drafting import kept_states, open_draft
from puna.worker.preprocess import Grammars, Images
from puna.worker.runner import Host, MainRunner
from puna.worker.startup import open_context, open_snapshots


class GenerateRunner(MainRunner):
    def __init__(self, host: Host, model: LlamaModel, load: LoadModel) -> None:
        self._host, self._vocabulary = host, model.vocabulary
        self._context, warnings = open_context(model, load.engine, kept_states(model, load))
        self._grammars = Grammars(model.vocabulary)
        self._grammar_threads = ThreadPoolExecutor(2)  # A grammar can take seconds to compile.
        self._images = Images(load.weights.projector, model, load.engine)
        self._image_thread = ThreadPoolExecutor(1)  # A decoded image may take 250 MB.
        self._may_have_grown = False
        self._engine = Engine(
            self._context,
            open_snapshots(self._context, load.weights, load.engine.cache),
            model_name=load.name,
            emit=self._emit,
            grant=self._grow,
            open_draft=partial(open_draft, self._context, load),
        )
        self._draft = self._engine.speculator.context
        failure = self._engine.speculator.failure
        self.warnings = [*warnings, *self._images.warnings, *filter(None, [failure])]
        host.parent.limit_backlog()

    @staticmethod
    def dry_run(model: LlamaModel, load: LoadModel) -> MemoryNeeds:
        with closing(open_context(model, load.engine, kept_states(model, load))[0]) as context:
            return dry_needs(context)

    def footprint(self) -> Footprint:
        others = [buffer for runner in self._host.runners for buffer in runner.buffers()]
        measured = footprint(self._context, [*self._images.buffers, *others], self._draft)
        # Another runner's context would be left without its weights.
        return replace(measured, can_move=self._context.model.can_move and not others)

    def take(self, request_id: int, request: object) -> bool:
        host, engine, answer = self._host, self._engine, self._host.parent.answer
        match request:
            case Generation():
                matcher = self._grammars.matcher(request.grammar) if request.grammar else None
                sequence = Sequence(request_id, request, self._vocabulary, matcher)
                host.on_loop(self._submit, sequence, self._images.placed_tiles(request.images))
            case Shift():
                tiles = self._images.placed_tiles(request.images)
                host.answer_on_loop(request_id, partial(engine.shift, request, tiles))
            case Cancel():
                engine.interrupt(request_id)
                host.on_loop(self._cancel, request_id)
            case CompileGrammar():
                compile_grammar = partial(self._grammars.compile, request.grammar)
                self._grammar_threads.submit(answer, request_id, compile_grammar)
            case LayOutImages():
                lay_out = partial(self._images.lay_out, request.files)
                self._image_thread.submit(answer, request_id, lay_out)
            case ListSlots():
                answer(request_id, engine.slot_states)
            case CountCells():
                answer(request_id, lambda: engine.scheduler.kv_slots.used)
            case Keep():
                keep = partial(engine.cache.keep, request.prompt, request.adapters, pin=request.pin)
                host.answer_on_loop(request_id, keep)
            case ClearCache():
                host.answer_on_loop(request_id, partial(self._clear_cache, request))
            case LimitSnapshots():
                host.on_loop(engine.cache.snapshots.limit_ram, request.headroom)
            case Retire():
                host.grants.put(
                    KvGrant(0)
                )  # The loop may be waiting for a grant that will not come.
                host.on_loop(self._retire)
            case _:
                return False
        return True

    def step(self) -> float | None:
        engine = self._engine
        if engine.scheduler.has_work:
            engine.step()
            if self._may_have_grown or self._draft is not engine.speculator.context:
                self._may_have_grown, self._draft = False, engine.speculator.context
                self._host.report_footprint()
        delay = engine.cache.save_some()
        if delay is None:
            delay = engine.cache.snapshots.expire()
        return 0 if engine.scheduler.has_work else delay

    def _submit(self, sequence: Sequence, tiles: list[PlacedTile]) -> None:
        self._engine.submit(sequence, tiles)
        self._may_have_grown |= bool(sequence.job.adapters)

    def _cancel(self, request_id: int) -> None:
        # The front no longer listens under the request's own id.
        if counts := self._engine.cancel(request_id):
            self._host.report(counts)

    def _emit(self, events: Events) -> None:
        if (failure := self._engine.speculator.failure) and failure not in self.warnings:
            events = [
                (id_, replace(each, warning=failure) if isinstance(each, Finish) else each)
                for id_, each in events
            ]
        answers = [(id_, each, not isinstance(each, Delta | ContextFull)) for id_, each in events]
        self._host.parent.send(answers)

    def _grow(self, demand: KvDemand) -> int:
        """Grow the cache as the pool allows. If a GPU has less room than it said, ask again."""
        context, self._may_have_grown = self._context, True
        while True:
            grant = self._host.ask_for_cells(demand)
            if grant.layout and not context.model.can_move:
                return context.capacity
            self._engine.grow(grant.cells, grant.layout)
            if context.capacity >= min(grant.cells, demand.longest):
                return context.capacity
            demand = replace(demand, failures=demand.failures + 1)

    def _clear_cache(self, request: ClearCache) -> None:
        self._engine.clear_cache()
        if request.for_good:
            self._engine.cache.snapshots.leave_disk()

    def _retire(self) -> None:
        self._engine.cache.flush()
        os._exit(0)
