"""The loop of a worker whose model embeds or ranks: tokenise a few texts, compute a batch,
answer.

Texts are tokenised here, a slice at a time. On a thread of its own, a large request would hold
the interpreter's lock against the hundreds of calls that fill each batch.
"""

import os
import queue
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import numpy as np

from puna.engine.embedding import (
    LONG_SEQUENCE,
    EmbedInput,
    InputChunk,
    Packer,
    PairInputs,
    TextInputs,
)
from puna.errors import BadRequestError, PunaError
from puna.ipc.channel import Answer, Cancel, Parent, as_puna_error
from puna.llama.base_context import ComputeError
from puna.llama.embedding_context import VectorRows
from puna.llama.model import LlamaModel
from puna.messages.embed import Embed, Embedded, Vectors
from puna.messages.generate import KvDemand, SlotState
from puna.messages.sizes import Footprint
from puna.messages.worker import (
    ClearCache,
    CountCells,
    LimitSnapshots,
    ListSlots,
    Load,
    Ping,
    Retire,
)
from puna.worker.startup import open_embedding_context

_MESSAGE_BYTES = 2**16  # each wakes the front, which takes a core from the compute threads

# An encoder's tokens attend across the whole batch, padded to a multiple of this, so on a CPU
# a larger one is slower.
_CPU_BATCH_TOKENS = 256
_READING_SECONDS = 0.02  # between two batches


class EmbeddingJob:
    def __init__(self, request: Embed, texts: TextInputs, pairs: PairInputs) -> None:
        self.request = request
        self.inputs: list[EmbedInput] = []
        self.tokens = self.computed_tokens = 0
        if request.query is None:
            self._unread = texts.read(request.inputs, request.most_tokens, request.input_name)
        else:
            self._unread = pairs.read(request.query, map(str, request.inputs), request.most_tokens)
        self._answered = 0
        self._unsent: list[tuple[int, bytes]] = []

    @property
    def is_read(self) -> bool:
        return len(self.inputs) == len(self.request.inputs)

    @property
    def is_done(self) -> bool:
        return self._answered == len(self.request.inputs)

    def name_of(self, each: EmbedInput) -> str:
        name = self.request.input_name.format(each.index)
        return name if self.request.query is None else f"{name} with the query"

    def read_one(self) -> None:
        each = next(self._unread)
        if each.is_cut and not self.request.truncate:
            # With Ollama's words, which some clients look for.
            raise BadRequestError(
                f"{self.name_of(each)}: the input length exceeds the context length "
                f"of {self.request.most_tokens} tokens, and truncate is false"
            )
        self.inputs.append(each)
        self.tokens += len(each.tokens)

    def record(self, piece: InputChunk, row: VectorRows) -> Vectors | None:
        """Gives the vectors so far, when there are enough for a message or no more will come."""
        self.computed_tokens += piece.end - piece.start
        if not piece.is_last:
            return None
        vector = self._finished(row)
        self._unsent.append((piece.input.index, vector))
        self._answered += 1
        if not self.is_done and len(self._unsent) * len(vector) < _MESSAGE_BYTES:
            return None
        vectors, self._unsent = Vectors(self._unsent), []
        return vectors

    def summary(self) -> Embedded:
        return Embedded(self.tokens, [each.index for each in self.inputs if each.is_cut])

    def _finished(self, row: VectorRows) -> bytes:
        vector = row[: self.request.dimensions].astype(np.float64)  # whose squares cannot overflow
        if self.request.normalise:
            vector /= np.linalg.norm(vector) or 1
        return vector.astype("<f4").tobytes()


class EmbedRunner:
    def __init__(
        self,
        parent: Parent,
        load_id: int,
        load: Load,
        model: LlamaModel,
        grant: Callable[[KvDemand], int],
    ) -> None:
        setup = load.engine
        assert setup
        assert setup.embedding
        self._parent, self._load_id, self._grant = parent, load_id, grant
        self._context = context = open_embedding_context(model, load.weights, setup)
        self._slots = setup.slots
        self._texts = TextInputs(context.model.vocabulary)
        self._pairs = PairInputs(context.model.vocabulary, setup.embedding.rerank_template)
        batch_tokens = context.capacity if setup.split else min(_CPU_BATCH_TOKENS, context.capacity)
        self._packer = Packer(batch_tokens, context.sequences, context.chunk_tokens)
        self._jobs: dict[int, EmbeddingJob] = {}
        self._reading: dict[int, EmbeddingJob] = {}  # the first is next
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
                request = self._jobs[batch[0].job].request
                self._context.use_threads([job.request.threads for job in self._jobs.values()])
                self._context.use_adapters(request.adapters)
                self._compute(batch)

    def _admit(self, job_id: int, request: Embed) -> None:
        self._jobs[job_id] = job = EmbeddingJob(request, self._texts, self._pairs)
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
                job.read_one()
                if job.is_read:
                    self._make_room(job)
                    self._load_adapters(job)
                    self._packer.add(job_id, job.inputs, job.request.adapters)
                else:
                    self._reading[job_id] = job
            except Exception as error:
                self._fail(job_id, error)

    def _load_adapters(self, job: EmbeddingJob) -> None:
        if wanted := job.request.adapters:
            others = (each.request.adapters for each in self._jobs.values())
            in_use = set(self._context.adapters).union(*others)
            self._context.model.adapters.load(wanted, in_use=in_use)
            self._report_footprint()

    def _report_footprint(self) -> None:
        self._parent.send([(self._load_id, self.footprint(), False)])

    def _make_room(self, job: EmbeddingJob) -> None:
        longest = max(job.inputs, key=lambda each: len(each.tokens))
        context, length = self._context, len(longest.tokens)
        if length <= context.capacity:
            return
        try:
            cells = self._grant(KvDemand(context.capacity, length, length))
            if cells < length:
                raise PunaError(
                    f"{job.name_of(longest)} has {length} tokens, and there is memory for "
                    f"{cells}; lower num_ctx, or free some memory"
                )
            self._packer.rewind()
            context.grow(min(cells, job.request.most_tokens))
        finally:
            self._report_footprint()

    def _compute(self, batch: list[InputChunk]) -> None:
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
                        self._fail(piece.job, PunaError(f"{job.name_of(piece.input)}: {error}"))
            return
        self._answer(batch, rows)

    def _answer(self, batch: list[InputChunk], rows: VectorRows) -> None:
        answers: list[Answer] = []
        for piece, row in zip(batch, rows, strict=True):
            job = self._jobs[piece.job]
            if vectors := job.record(piece, row):
                answers.append((piece.job, vectors, False))
            if piece.is_last:
                self._context.forget(piece.sequence)
            if job.is_done:
                del self._jobs[piece.job]
                answers.append((piece.job, job.summary(), True))
        if answers:
            self._parent.send(answers)

    def _slot_states(self) -> list[SlotState]:
        """A slot for each request, as none has to wait for one."""
        busy = [
            SlotState(index, "reading", min(job.computed_tokens, job.tokens), job.tokens)
            for index, job in enumerate(list(self._jobs.values()))
        ]
        return busy + [SlotState(index, "idle", 0) for index in range(len(busy), self._slots)]
