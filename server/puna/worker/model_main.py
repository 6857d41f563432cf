"""The process that holds one model.

The main thread runs the step loop and nothing else. A second reads requests, and answers at once
those that are quick; long texts go on to a small pool, so that neither of the two waits for them.
"""

import gc
import os
import queue
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, assert_never

from puna.engine.loop import Engine, Events
from puna.engine.reply import Reply
from puna.errors import BadRequestError, PunaError
from puna.llama.context import Context
from puna.llama.log import start_backend
from puna.llama.model import Model
from puna.types import Delta, Demand, Generation
from puna.worker.channel import Cancel, Parent, as_puna_error
from puna.worker.messages import (
    Detokenize,
    EncodePrompt,
    EngineSetup,
    Footprint,
    Grant,
    ListSlots,
    Load,
    Loaded,
    Placement,
    Tokenize,
)

# Below this length, handing a text to another thread costs more than tokenising it.
_QUICK_LENGTH = 2048

Request = Generation | Cancel | Grant | EncodePrompt | Tokenize | Detokenize | ListSlots


class ModelWorker:
    def __init__(self, parent: Parent, requests: Iterator[tuple[int, Any]]) -> None:
        self._parent = parent
        self._load_id, self._load = next(requests)
        self._for_the_loop: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._grants: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._pool = ThreadPoolExecutor(2)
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
        while True:
            self._for_the_loop.get()()
            self._work()

    def _open(self, load: Load) -> Loaded:
        start_backend(verbose=load.verbose)
        placement = load.engine.placement if load.engine else Placement()
        model = Model(
            load.weights.path,
            vocabulary_only=load.engine is None,
            overrides=dict(load.weights.overrides),
            gpu_layers=placement.gpu_layers,
            main_gpu=placement.main_gpu,
            use_mmap=placement.use_mmap,
        )
        vocabulary = self._vocabulary = model.vocabulary
        footprint = self._start_engine(model, load.engine) if load.engine else Footprint()
        return Loaded(
            vocabulary.special, vocabulary.bos if vocabulary.adds_bos else None, footprint
        )

    def _start_engine(self, model: Model, setup: EngineSetup) -> Footprint:
        if not model.can_generate:
            raise BadRequestError("encoder and diffusion models cannot generate text in Puna")
        self._context = Context(
            model,
            cells=setup.cells,
            slots=setup.slots,
            batch_size=setup.batch_size,
            threads=setup.threads,
            flash_attention=setup.flash_attention,
        )
        self._engine = Engine(self._context, emit=self._emit, grant=self._ask_for_cells)
        return _measure(self._context)

    def _work(self) -> None:
        while True:
            while not self._for_the_loop.empty():
                self._for_the_loop.get()()
            if not self._engine.scheduler.has_work:
                return
            cells = self._context.capacity
            self._engine.step()
            if self._context.capacity != cells:
                self._parent.send([(self._load_id, _measure(self._context), False)])

    def _emit(self, events: Events) -> None:
        self._parent.send([(id_, event, not isinstance(event, Delta)) for id_, event in events])

    def _ask_for_cells(self, demand: Demand) -> int:
        self._parent.send([(self._load_id, demand, False)])
        return self._grants.get()

    def _read(self, requests: Iterator[tuple[int, Request]]) -> None:
        for request_id, request in requests:
            try:
                self._dispatch(request_id, request)
            except Exception as error:
                self._parent.send([(request_id, as_puna_error(error), True)])

    def _dispatch(self, request_id: int, request: Request) -> None:
        match request:
            case Generation():
                reply = Reply(request_id, request, self._vocabulary)
                self._for_the_loop.put(partial(self._engine.submit, reply))
            case Cancel():
                if self._load.engine and request_id != self._load_id:
                    self._for_the_loop.put(partial(self._engine.cancel, request_id))
            case Grant():
                self._grants.put(request.cells)
            case ListSlots():
                self._parent.answer(request_id, self._engine.scheduler.slot_states)
            case EncodePrompt():
                length = len(request.prompt.text) + len(request.context)
                self._answer(request_id, length, partial(self._encode, request))
            case Tokenize():
                self._answer(request_id, len(request.text), partial(self._tokenize, request))
            case Detokenize():
                self._answer(request_id, len(request.tokens), partial(self._detokenize, request))
            case _:
                assert_never(request)

    def _answer(self, request_id: int, length: int, work: Callable[[], object]) -> None:
        if length < _QUICK_LENGTH:
            self._parent.answer(request_id, work)
        else:
            self._pool.submit(self._parent.answer, request_id, work)

    def _encode(self, request: EncodePrompt) -> list[int]:
        self._vocabulary.check(request.context, "context")
        return self._vocabulary.encode_prompt(request.prompt, request.context)

    def _tokenize(self, request: Tokenize) -> tuple[list[int], list[bytes]]:
        tokens = self._vocabulary.tokenize(
            request.text, add_special=request.add_special, parse_special=request.parse_special
        )
        return tokens, list(map(self._vocabulary.piece, tokens)) if request.with_pieces else []

    def _detokenize(self, request: Detokenize) -> str:
        self._vocabulary.check(request.tokens, "tokens")
        return self._vocabulary.detokenize(request.tokens)


def _measure(context: Context) -> Footprint:
    model = context.model
    copied = sum(buffer.size for buffer in model.buffers if "Mapped" not in buffer.device)
    cache = sum(buffer.size for buffer in context.buffers if buffer.purpose == "KV")
    buffers = model.buffers + context.buffers
    total = model.size + sum(buffer.size for buffer in context.buffers)
    return Footprint(
        cells=context.capacity,
        bytes_per_cell=cache // context.capacity,
        total_bytes=total,
        gpu_bytes=min(total, sum(buffer.size for buffer in buffers if buffer.is_on_gpu)),
        mapped_bytes=max(0, model.size - copied),
    )


def main() -> None:
    parent = Parent()
    try:
        ModelWorker(parent, parent.requests()).run()
    except Exception:
        traceback.print_exc()
        os._exit(1)  # at once, so that the front can tell the waiting requests why


if __name__ == "__main__":
    main()
