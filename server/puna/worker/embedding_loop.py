"""The loop of a worker whose model embeds or ranks: read a few texts, compute a batch, answer.

Texts are tokenised here, a slice at a time. On a thread of its own, a large request would hold
the interpreter's lock against the hundreds of calls that fill each batch.
"""

import os
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import NoReturn

import numpy as np

from puna.engine.embedding.inputs import Pairs, Texts
from puna.engine.embedding.packing import LONG_SEQUENCE, Input, Packer, Piece
from puna.errors import BadRequestError, PunaError
from puna.llama.context import ComputeError
from puna.llama.embedding_context import EmbeddingContext
from puna.llama.embedding_context import Vectors as Rows
from puna.llama.measuring import dry_needs
from puna.llama.model import Model
from puna.sizes import Footprint, Needs
from puna.types import Demand, SlotState
from puna.worker.channel import Answer, Cancel, Parent, as_puna_error
from puna.worker.embedding_messages import Embed, Embedded, Vectors
from puna.worker.messages import (
    ClearCache,
    CountCells,
    DryLoad,
    EngineSetup,
    LimitSnapshots,
    ListSlots,
    Load,
    Ping,
    Retire,
    Weights,
)

# An encoder's tokens attend across the whole batch, padded to a multiple of this, so on a CPU
# a larger one is slower.
_CPU_BATCH_TOKENS = 256
_READING_SECONDS = 0.02  # between two batches
_MESSAGE_BYTES = 2**16  # each wakes the front, which takes a core from the compute threads


def dry_embedding_needs(model: Model, request: DryLoad) -> Needs:
    with closing(_open_context(model, request.weights, request.engine)) as context:
        return dry_needs(context)


def _open_context(model: Model, weights: Weights, setup: EngineSetup) -> EmbeddingContext:
    assert setup.embedding
    if weights.is_embedding_apart and not model.can_generate:
        raise BadRequestError("T5 and diffusion models cannot embed in Puna")
    second_segment = None
    if setup.embedding.segments:
        from puna.llama.segments import SecondSegment, Table  # slow to import

        tables = (Table(weights.path, **asdict(each)) for each in setup.embedding.segments)
        second_segment = SecondSegment(*tables).embeddings
    return EmbeddingContext(
        model,
        pooling=setup.embedding.pooling,
        cells=setup.cells,
        threads=setup.threads,
        flash_attention=setup.flash_attention,
        second_segment=second_segment,
    )


@dataclass(slots=True)
class _Job:
    request: Embed
    unread: Iterator[Input]
    inputs: list[Input] = field(default_factory=list)
    tokens: int = 0
    computed_tokens: int = 0
    answered: int = 0
    unsent: list[tuple[int, bytes]] = field(default_factory=list)


class EmbeddingLoop:
    def __init__(
        self, parent: Parent, load_id: int, load: Load, model: Model, grant: Callable[[Demand], int]
    ) -> None:
        setup = load.engine
        assert setup
        assert setup.embedding
        self._parent, self._load_id, self._grant = parent, load_id, grant
        self._context = context = _open_context(model, load.weights, setup)
        self._slots = setup.slots
        self._texts = Texts(context.model.vocabulary)
        self._pairs = Pairs(context.model.vocabulary, setup.embedding.rerank_template)
        batch_tokens = context.capacity if setup.split else min(_CPU_BATCH_TOKENS, context.capacity)
        self._packer = Packer(batch_tokens, context.sequences, context.chunk_tokens)
        self._jobs: dict[int, _Job] = {}
        self._reading: dict[int, _Job] = {}  # the first is next
        self._news: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()

    def footprint(self) -> Footprint:
        return self._context.footprint()

    def take(self, request_id: int, request: object) -> bool:
        """On the thread that reads requests. False for one that any model's worker answers."""
        match request:
            case Embed():
                self._news.put(partial(self._admit, request_id, request))
            case Cancel():
                self._news.put(partial(self._drop, request_id))
            case ListSlots():
                self._parent.answer(request_id, self._slot_states)
            case CountCells():
                self._parent.answer(request_id, lambda: 0)  # it keeps nothing between batches
            case ClearCache():
                self._parent.answer(request_id, lambda: None)
            case Ping():
                self._news.put(partial(self._parent.answer, request_id, lambda: None))
            case Retire():
                os._exit(0)  # it has nothing to save
            case _:
                return isinstance(request, LimitSnapshots)
        return True

    def run(self) -> NoReturn:
        while True:
            while not self._jobs or not self._news.empty():
                self._news.get()()
            self._read_for_a_while()
            if batch := self._packer.next_batch():
                self._context.use_threads(self._jobs[batch[0].job].request.threads)
                self._compute(batch)

    def _admit(self, job_id: int, request: Embed) -> None:
        limit = request.most_tokens
        if request.query is None:
            unread = self._texts.read(request.inputs, limit)
        else:
            unread = self._pairs.read(request.query, map(str, request.inputs), limit)
        self._jobs[job_id] = job = _Job(request, unread)
        self._reading = {job_id: job} | self._reading

    def _drop(self, job_id: int) -> None:
        if job_id == self._packer.long_job:
            self._context.forget(LONG_SEQUENCE)
        self._packer.remove(job_id)
        self._reading.pop(job_id, None)
        self._jobs.pop(job_id, None)

    def _fail(self, job_id: int, error: Exception) -> None:
        if job_id in self._jobs:
            self._drop(job_id)
            self._parent.send([(job_id, as_puna_error(error), True)])

    def _read_for_a_while(self) -> None:
        """A job is computed only once all of it is read, so that a refusal wastes no work."""
        deadline = time.monotonic() + _READING_SECONDS
        while self._reading and time.monotonic() < deadline:
            job_id = next(iter(self._reading))
            job = self._reading.pop(job_id)
            try:
                if each := next(job.unread, None):
                    _require_whole(each, job.request)
                    job.inputs.append(each)
                    job.tokens += len(each.tokens)
                if len(job.inputs) < len(job.request.inputs):
                    self._reading[job_id] = job
                else:
                    self._make_room(max(job.inputs, key=lambda each: len(each.tokens)), job.request)
                    self._packer.add(job_id, job.inputs)
            except Exception as error:
                self._fail(job_id, error)

    def _make_room(self, longest: Input, request: Embed) -> None:
        context, length = self._context, len(longest.tokens)
        if length <= context.capacity:
            return
        try:
            cells = self._grant(Demand(context.capacity, length, length))
            if cells < length:
                raise PunaError(
                    f"{_name(longest, request)} has {length} tokens, and there is memory for "
                    f"{cells}; lower num_ctx, or free some memory"
                )
            self._packer.rewind()
            context.grow(min(cells, request.most_tokens))
        finally:
            self._parent.send([(self._load_id, self.footprint(), False)])

    def _compute(self, batch: list[Piece]) -> None:
        """A fault can reach every sequence of a batch, so after one each is tried alone."""
        try:
            rows = self._context.compute(batch)
            if not np.isfinite(rows).all():
                raise ComputeError("the model computed values that are not finite")
        except ComputeError as error:
            self._context.wipe()
            self._packer.rewind()
            for piece in batch:
                if job := self._jobs.get(piece.job):
                    if len(batch) > 1:
                        self._compute([piece])
                    else:
                        name = _name(piece.input, job.request)
                        self._fail(piece.job, PunaError(f"{name}: {error}"))
            return
        answers = [
            each for piece, row in zip(batch, rows, strict=True) for each in self._note(piece, row)
        ]
        if answers:
            self._parent.send(answers)

    def _note(self, piece: Piece, row: Rows) -> Iterator[Answer]:
        job = self._jobs[piece.job]
        job.computed_tokens += piece.end - piece.start
        if not piece.is_last:
            return
        self._context.forget(piece.sequence)
        vector = _finished(row, job.request)
        job.unsent.append((piece.input.index, vector))
        job.answered += 1
        is_done = job.answered == len(job.inputs)
        if is_done or len(job.unsent) * len(vector) >= _MESSAGE_BYTES:
            yield piece.job, Vectors(job.unsent), False
            job.unsent = []
        if is_done:
            del self._jobs[piece.job]
            cut = [each.index for each in job.inputs if each.is_cut]
            yield piece.job, Embedded(job.tokens, cut), True

    def _slot_states(self) -> list[SlotState]:
        """A slot for each request, as none has to wait for one."""
        busy = [
            SlotState(index, "reading", min(job.computed_tokens, job.tokens), job.tokens)
            for index, job in enumerate(list(self._jobs.values()))
        ]
        return busy + [SlotState(index, "idle", 0) for index in range(len(busy), self._slots)]


def _name(each: Input, request: Embed) -> str:
    if request.query is None:
        return f"input[{each.index}]"
    return f"documents[{each.index}] with the query"


def _require_whole(each: Input, request: Embed) -> None:
    if each.is_cut and not request.truncate:
        # With Ollama's words, which some clients look for.
        raise BadRequestError(
            f"{_name(each, request)}: the input length exceeds the context length "
            f"of {request.most_tokens} tokens, and truncate is false"
        )


def _finished(row: Rows, request: Embed) -> bytes:
    vector = row[: request.dimensions].astype(np.float64)  # whose squares cannot overflow
    if request.normalise:
        vector /= np.linalg.norm(vector) or 1
    return vector.astype("<f4").tobytes()
