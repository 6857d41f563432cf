"""The runner that embeds or ranks. Each step tokenises a few texts, and computes one batch.

Texts are tokenised on the loop, a slice at a time. On a thread of its own, a large request would
hold the interpreter's lock against the hundreds of calls that fill each batch.
"""

import time
from contextlib import closing
from dataclasses import asdict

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
from puna.ipc.channel import Answer, Cancel, as_puna_error
from puna.llama.base_context import ComputeError
from puna.llama.embedding_context import EmbeddingContext, VectorRows
from puna.llama.footprint import dry_needs
from puna.llama.model import LlamaModel
from puna.messages.embed import Embed, Embedded, EmbeddingSetup, Vectors
from puna.messages.generate import KvDemand, SlotState
from puna.messages.sizes import Footprint, MemoryNeeds
from puna.messages.worker import ListSlots, LoadModel
from puna.worker.runner import Host, MainRunner

_MESSAGE_BYTES = 2**16  # Each message wakes the front, which takes a core from computing.

# An encoder's tokens attend across the whole batch, which is padded to a multiple of this. So on a
# CPU, a larger batch is slower.
_CPU_BATCH_TOKENS = 256
_TOKENIZING_SECONDS = 0.02  # The loop tokenises for this long between two batches.


class EmbeddingJob:
    def __init__(self, request: Embed, texts: TextInputs, pairs: PairInputs) -> None:
        self.request = request
        self.inputs: list[EmbedInput] = []
        self.tokens = self.computed_tokens = 0
        if request.query is None:
            self._untokenized = texts.read(request.inputs, request.max_tokens, request.input_name)
        else:
            self._untokenized = pairs.read(
                request.query, map(str, request.inputs), request.max_tokens, request.document_limit
            )
        self._answered = 0
        self._unsent: list[tuple[int, bytes]] = []

    @property
    def is_tokenized(self) -> bool:
        return len(self.inputs) == len(self.request.inputs)

    @property
    def is_done(self) -> bool:
        return self._answered == len(self.request.inputs)

    def name_of(self, each: EmbedInput) -> str:
        name = self.request.input_name.format(each.index)
        return name if self.request.query is None else f"{name} with the query"

    def tokenize_one(self) -> None:
        each = next(self._untokenized)
        if each.is_cut and not self.request.truncate:
            # These are Ollama's words, which some clients look for.
            raise BadRequestError(
                f"{self.name_of(each)}: the input length exceeds the context length "
                f"of {self.request.max_tokens} tokens, and truncate is false"
            )
        self.inputs.append(each)
        self.tokens += len(each.tokens)

    def record(self, chunk: InputChunk, row: VectorRows) -> Vectors | None:
        """Return the vectors so far, once they fill a message or no more will come."""
        self.computed_tokens += chunk.end - chunk.start
        if not chunk.is_last:
            return None
        vector = self._encode_vector(row)
        self._unsent.append((chunk.input.index, vector))
        self._answered += 1
        if not self.is_done and len(self._unsent) * len(vector) < _MESSAGE_BYTES:
            return None
        vectors, self._unsent = Vectors(self._unsent), []
        return vectors

    def summary(self) -> Embedded:
        return Embedded(self.tokens, [each.index for each in self.inputs if each.is_cut])

    def _encode_vector(self, row: VectorRows) -> bytes:
        vector = row[: self.request.dimensions].astype(np.float64)  # Squares fit in float64.
        if self.request.normalise:
            vector /= np.linalg.norm(vector) or 1
        return vector.astype("<f4").tobytes()


class EmbedRunner(MainRunner):
    def __init__(self, host: Host, model: LlamaModel, load: LoadModel) -> None:
        setup = load.engine
        assert isinstance(setup.runner, EmbeddingSetup)
        self._host, self._slots = host, setup.slots
        self._context = context = _open_context(model, load)
        self._texts = TextInputs(model.vocabulary)
        self._pairs = PairInputs(model.vocabulary, setup.runner.rerank_template)
        batch_tokens = context.capacity if model.gpus else min(_CPU_BATCH_TOKENS, context.capacity)
        self._packer = Packer(batch_tokens, context.sequences, context.chunk_tokens)
        self._jobs: dict[int, EmbeddingJob] = {}
        self._tokenizing: dict[int, EmbeddingJob] = {}  # They take turns, in this order.

    @staticmethod
    def dry_run(model: LlamaModel, load: LoadModel) -> MemoryNeeds:
        with closing(_open_context(model, load)) as context:
            return dry_needs(context)

    def footprint(self) -> Footprint:
        return self._context.footprint()

    def take(self, request_id: int, request: object) -> bool:
        match request:
            case Embed():
                self._host.on_loop(self._admit, request_id, request)
            case Cancel():
                self._host.on_loop(self._drop, request_id)
            case ListSlots():
                self._host.parent.answer(request_id, self._slot_states)
            case _:
                return False
        return True

    def step(self) -> float | None:
        self._tokenize_some()
        if batch := self._packer.next_batch():
            request = self._jobs[batch[0].job].request
            self._context.use_threads([job.request.threads for job in self._jobs.values()])
            self._context.use_adapters(request.adapters)
            self._compute(batch)
        return 0 if self._jobs else None

    def _admit(self, job_id: int, request: Embed) -> None:
        self._jobs[job_id] = job = EmbeddingJob(request, self._texts, self._pairs)
        self._tokenizing = {job_id: job} | self._tokenizing

    def _drop(self, job_id: int) -> None:
        if job_id == self._packer.long_job:
            self._context.forget(LONG_SEQUENCE)
        self._packer.remove(job_id)
        self._tokenizing.pop(job_id, None)
        self._jobs.pop(job_id, None)

    def _fail(self, job_id: int, error: Exception) -> None:
        if job_id in self._jobs:
            self._drop(job_id)
            self._host.parent.send([(job_id, as_puna_error(error), True)])

    def _tokenize_some(self) -> None:
        """A job is computed only once all of it is tokenised, so that a refusal wastes no work."""
        deadline = time.monotonic() + _TOKENIZING_SECONDS
        while self._tokenizing and time.monotonic() < deadline:
            job_id = next(iter(self._tokenizing))
            job = self._tokenizing.pop(job_id)
            try:
                job.tokenize_one()
                if job.is_tokenized:
                    self._make_room(job)
                    self._load_adapters(job)
                    self._packer.add(job_id, job.inputs, job.request.adapters)
                else:
                    self._tokenizing[job_id] = job
            except Exception as error:
                self._fail(job_id, error)

    def _load_adapters(self, job: EmbeddingJob) -> None:
        if wanted := job.request.adapters:
            others = (each.request.adapters for each in self._jobs.values())
            in_use = set(self._context.adapters).union(*others)
            self._context.model.adapters.load(wanted, in_use=in_use)
            self._host.report_footprint()

    def _make_room(self, job: EmbeddingJob) -> None:
        longest = max(job.inputs, key=lambda each: len(each.tokens))
        context, length = self._context, len(longest.tokens)
        if length <= context.capacity:
            return
        try:
            cells = self._host.ask_for_cells(KvDemand(context.capacity, length, length)).cells
            if cells < length:
                raise PunaError(
                    f"{job.name_of(longest)} has {length} tokens, and there is memory for "
                    f"{cells}; lower num_ctx, or free some memory"
                )
            self._packer.rewind()
            context.grow(min(cells, job.request.max_tokens))
        finally:
            self._host.report_footprint()

    def _compute(self, batch: list[InputChunk]) -> None:
        """One bad input can spoil a whole batch, so after an error each input is tried alone."""
        try:
            rows = self._context.compute(batch)
            if not np.isfinite(rows).all():
                raise ComputeError("the model computed values that are not finite")
        except ComputeError as error:
            self._context.wipe()
            self._packer.rewind()
            for chunk in batch:
                if job := self._jobs.get(chunk.job):
                    if len(batch) > 1:
                        self._compute([chunk])
                    else:
                        self._fail(chunk.job, PunaError(f"{job.name_of(chunk.input)}: {error}"))
            return
        self._answer(batch, rows)

    def _answer(self, batch: list[InputChunk], rows: VectorRows) -> None:
        answers: list[Answer] = []
        for chunk, row in zip(batch, rows, strict=True):
            job = self._jobs[chunk.job]
            if vectors := job.record(chunk, row):
                answers.append((chunk.job, vectors, False))
            if chunk.is_last:
                self._context.forget(chunk.sequence)
            if job.is_done:
                del self._jobs[chunk.job]
                answers.append((chunk.job, job.summary(), True))
        if answers:
            self._host.parent.send(answers)

    def _slot_states(self) -> list[SlotState]:
        """Show a busy slot for each request, as no request has to wait for one."""
        busy = [
            SlotState(index, "reading", min(job.computed_tokens, job.tokens), job.tokens)
            for index, job in enumerate(list(self._jobs.values()))
        ]
        return busy + [SlotState(index, "idle", 0) for index in range(len(busy), self._slots)]


def _open_context(model: LlamaModel, load: LoadModel) -> EmbeddingContext:
    weights, setup = load.weights, load.engine
    assert isinstance(setup.runner, EmbeddingSetup)
    if weights.is_embedding_apart and not model.can_generate:
        raise BadRequestError("T5 and diffusion models cannot embed in Puna")
    second_segment = None
    if setup.runner.segments:
        from puna.llama.segments import SecondSegment, Table  # It is slow to import.

        tables = (Table(weights.path, **asdict(each)) for each in setup.runner.segments)
        second_segment = SecondSegment(*tables).embeddings
    return EmbeddingContext(
        model,
        pooling=setup.runner.pooling,
        cells=setup.cells,
        threads=setup.threads,
        flash_attention=setup.flash_attention,
        second_segment=second_segment,
    )
