"""The process that holds one model. It may be started long before it is told which.

The main thread runs the step loop and nothing else. A second reads requests, and answers at once
those that are quick; long texts go on to a small pool, so that neither of the two waits for them.
"""

import gc
import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from puna.engine.engine import Engine
from puna.engine.sequence import Events, Sequence
from puna.engine.vision import PlacedTile
from puna.errors import PunaError
from puna.ipc.channel import Cancel, Parent, as_puna_error, print_fault
from puna.llama.base_context import has_beaten
from puna.llama.footprint import footprint
from puna.messages.generate import ContextFull, Delta, Generation, KvDemand, Shift
from puna.messages.score import ScoringRequest
from puna.messages.sizes import Footprint
from puna.messages.worker import (
    ClearCache,
    CountCells,
    Keep,
    KvGrant,
    LimitSnapshots,
    ListSlots,
    Load,
    Loaded,
    MeasureGpus,
    Ping,
    Retire,
)
from puna.worker.embed_runner import EmbedRunner
from puna.worker.preprocess import Grammars, Preprocessor, TextRequest, VisionEncoder
from puna.worker.score_runner import Host, ScoreRunner
from puna.worker.startup import (
    measure_gpus,
    open_context,
    open_model,
    open_snapshots,
    wait_for_load,
)

MemoryRequest = KvGrant | MeasureGpus | LimitSnapshots | CountCells
EngineRequest = Generation | Shift | Cancel | ListSlots | Keep | ClearCache | Ping | Retire
Request = EngineRequest | MemoryRequest | TextRequest | ScoringRequest


class ModelWorker:
    def __init__(self, parent: Parent, requests: Iterator[tuple[int, Any]]) -> None:
        self._parent = parent
        self._load_id, self._load = wait_for_load(parent, requests)
        self._for_the_loop: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._grants: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._may_have_grown = False
        self._is_stepping = False
        self._vision_encoder = VisionEncoder()
        self._embed_runner: EmbedRunner | None = None
        # Started before the load, so that the process ends with the front even during one.
        threading.Thread(target=self._read, args=(requests,), daemon=True).start()

    def run(self) -> None:
        try:
            loaded = self._open(self._load)
        except PunaError as error:
            self._parent.send([(self._load_id, error, True)])
            threading.Event().wait()  # the front ends this process
            return
        gc.freeze()  # a full collection would otherwise walk every import between two tokens
        self._parent.send([(self._load_id, loaded, False)])
        if self._embed_runner:
            self._embed_runner.run()
        self._parent.limit_backlog()
        self._is_stepping, delay = bool(self._load.engine), None
        while True:
            if delay != 0:
                with suppress(queue.Empty):
                    self._for_the_loop.get(timeout=delay)()
            delay = self._work()

    def _open(self, load: Load) -> Loaded:
        model = open_model(load.weights, load.engine)
        vocabulary = self._vocabulary = model.vocabulary
        self._grammars = Grammars(vocabulary)
        self._preprocessor = Preprocessor(
            self._parent, vocabulary, self._grammars, self._vision_encoder
        )
        added_bos = vocabulary.bos if vocabulary.adds_bos else None
        if not load.engine:
            return Loaded(vocabulary.special, added_bos, Footprint())
        if load.engine.embedding:
            loop = EmbedRunner(self._parent, self._load_id, load, model, self._ask_for_cells)
            self._embed_runner = loop
            return Loaded(vocabulary.special, added_bos, loop.footprint())
        self._context, warnings = open_context(model, load.engine)
        warnings += self._vision_encoder.open(load.weights.projector, model, load.engine)
        self._engine = Engine(
            self._context,
            open_snapshots(self._context, load.weights, load.engine.cache),
            model_name=load.name,
            emit=self._emit,
            grant=self._ask_for_cells,
        )
        later, grant, report = self._for_the_loop.put, self._ask_for_cells, self._report_footprint
        self._score_runner = ScoreRunner(
            Host(self._parent, load.engine, self._context, later, grant, report)
        )
        return Loaded(vocabulary.special, added_bos, self._footprint(), warnings)

    def _footprint(self) -> Footprint:
        return footprint(
            self._context, [*self._vision_encoder.buffers, *self._score_runner.buffers]
        )

    def _report_footprint(self) -> None:
        self._parent.send([(self._load_id, self._footprint(), False)])

    def _submit(self, sequence: Sequence, placed_tiles: list[PlacedTile]) -> None:
        self._engine.submit(sequence, placed_tiles)
        self._may_have_grown |= bool(sequence.job.adapters)

    def _cancel(self, request_id: int) -> None:
        if token_counts := self._engine.cancel(
            request_id
        ):  # nobody listens under its own id any more
            self._parent.send([(self._load_id, token_counts, False)])

    def _work(self) -> float | None:
        """Take a step, if there is one. Gives the seconds that it may then wait for a request."""
        while not self._for_the_loop.empty():
            self._for_the_loop.get()()
        if self._engine.scheduler.has_work:
            self._engine.step()
            if self._may_have_grown:
                self._may_have_grown = False
                self._report_footprint()
        delay = self._engine.cache.save_some()
        if delay is None:
            delay = self._engine.cache.snapshots.expire()
        return 0 if self._engine.scheduler.has_work else delay

    def _retire(self) -> None:
        self._engine.cache.flush()
        os._exit(0)

    def _emit(self, events: Events) -> None:
        answers = [(id_, each, not isinstance(each, Delta | ContextFull)) for id_, each in events]
        self._parent.send(answers)

    def _ask_for_cells(self, demand: KvDemand) -> int:
        self._parent.send([(self._load_id, demand, False)])
        self._may_have_grown = True
        return self._grants.get()

    def _clear_cache(self, request: ClearCache) -> None:
        self._engine.clear_cache()
        if request.for_good:
            self._engine.cache.snapshots.leave_disk()

    def _read(self, requests: Iterator[tuple[int, Request]]) -> None:
        for request_id, request in requests:
            try:
                if isinstance(request, Ping) and has_beaten():
                    self._parent.send([(request_id, None, True)])
                elif not (self._embed_runner and self._embed_runner.take(request_id, request)):
                    self._dispatch(request_id, request)
            except Exception as error:
                self._parent.send([(request_id, as_puna_error(error), True)])

    def _dispatch(self, request_id: int, request: Request) -> None:
        match request:
            case Generation():
                matcher = self._grammars.matcher(request.grammar) if request.grammar else None
                sequence = Sequence(request_id, request, self._vocabulary, matcher)
                placed_tiles = self._vision_encoder.placed_tiles(request.images)
                self._for_the_loop.put(partial(self._submit, sequence, placed_tiles))
            case Shift():
                shift = partial(
                    self._engine.shift, request, self._vision_encoder.placed_tiles(request.images)
                )
                self._for_the_loop.put(partial(self._parent.answer, request_id, shift))
            case Cancel():
                if self._load.engine and request_id != self._load_id:
                    self._for_the_loop.put(partial(self._cancel, request_id))
            case KvGrant() | MeasureGpus() | LimitSnapshots() | CountCells():
                self._dispatch_memory(request_id, request)
            case ScoringRequest():
                self._score_runner.dispatch(request_id, request)
            case ListSlots():
                self._parent.answer(request_id, self._engine.scheduler.slot_states)
            case Keep():
                keep = partial(
                    self._engine.cache.keep, request.prompt, request.adapters, pin=request.pin
                )
                self._for_the_loop.put(partial(self._parent.answer, request_id, keep))
            case ClearCache():
                clear = partial(self._clear_cache, request)
                self._for_the_loop.put(partial(self._parent.answer, request_id, clear))
            case Ping():
                self._pong(request_id)
            case Retire():
                self._grants.put(0)  # the loop may be waiting for an answer that will not come
                self._for_the_loop.put(self._retire)
            case _:
                self._preprocessor.dispatch(request_id, request)

    def _pong(self, request_id: int) -> None:
        answer = partial(self._parent.answer, request_id, lambda: None)
        if self._is_stepping:
            self._for_the_loop.put(answer)
        else:  # it is loading, or has a vocabulary alone
            answer()

    def _dispatch_memory(self, request_id: int, request: MemoryRequest) -> None:
        match request:
            case KvGrant():
                self._grants.put(request.cells)
            case MeasureGpus():  # here, as the loop is waiting for the grant that depends on it
                self._parent.answer(request_id, partial(measure_gpus, request))
            case LimitSnapshots():
                limit = self._engine.cache.snapshots.limit_ram
                self._for_the_loop.put(partial(limit, request.headroom))
            case CountCells():
                self._parent.answer(request_id, lambda: self._engine.scheduler.kv_slots.used)


def main() -> None:
    parent = Parent()
    try:
        ModelWorker(parent, parent.requests()).run()
    except Exception as error:
        print_fault(error)
        os._exit(1)  # at once, so that the front can tell the waiting requests why


if __name__ == "__main__":
    main()
