"""Packs the inputs of all requests into shared batches, in turns. No I/O."""

from collections import deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

LONG_SEQUENCE = 0  # for the one input that is being read in chunks


@dataclass(frozen=True, slots=True)
class EmbedInput:
    index: int  # in its request
    tokens: Sequence[int]
    second_text: int = 0  # where the document of a pair starts, or 0
    is_cut: bool = False


@dataclass(frozen=True, slots=True)
class InputChunk:
    """An input's part in one batch, which is all of it unless it is read in chunks."""

    job: int
    input: EmbedInput
    sequence: int
    start: int
    end: int

    @property
    def tokens(self) -> Sequence[int]:
        return self.input.tokens[self.start : self.end]

    @property
    def second_text(self) -> int:
        return self.input.second_text

    @property
    def is_last(self) -> bool:
        return self.end == len(self.input.tokens)


@dataclass(slots=True)
class Packer:
    """Jobs give one input each in turn, so none waits for more than that from any other."""

    batch_tokens: int  # an input that has more goes alone
    sequences: int
    chunk_tokens: int | None  # an input that has more is read in chunks, if the model allows it
    long_job: int | None = None
    _long_position: int = 0
    _turns: dict[int, deque[EmbedInput]] = field(default_factory=dict)  # the first is next
    _groups: dict[int, Hashable] = field(default_factory=dict)

    def add(self, job: int, inputs: Sequence[EmbedInput], group: Hashable = None) -> None:
        """Only jobs of one `group` share a batch."""
        self._turns[job], self._groups[job] = deque(inputs), group

    def remove(self, job: int) -> None:
        self._turns.pop(job, None)
        self._groups.pop(job, None)
        if job == self.long_job:
            self.long_job, self._long_position = None, 0

    def rewind(self) -> None:
        """The cache has been emptied, so the long input starts again."""
        self._long_position = 0

    def next_batch(self) -> list[InputChunk]:
        batch: list[InputChunk] = []
        room, first = self.batch_tokens, self._next_job()
        if first is None:
            return batch
        others = {job for job, group in self._groups.items() if group != self._groups[first]}
        while len(batch) + 1 < self.sequences and (job := self._next_job(others)) is not None:
            inputs = self._turns[job]
            length = len(inputs[0].tokens)
            if batch and length > room:
                break
            if self._is_long(inputs[0]):
                return [self._next_chunk(job, inputs)]
            batch.append(
                InputChunk(job, inputs.popleft(), LONG_SEQUENCE + 1 + len(batch), 0, length)
            )
            room -= length
            self._end_turn(job)
        return batch

    def _next_job(self, passed_over: Collection[int] = ()) -> int | None:
        """One whose input is long keeps its place while another long one has the cache."""
        for job, inputs in self._turns.items():
            may_go = self.long_job in (None, job) or not self._is_long(inputs[0])
            if may_go and job not in passed_over:
                return job
        return None

    def _is_long(self, each: EmbedInput) -> bool:
        return self.chunk_tokens is not None and len(each.tokens) > self.chunk_tokens

    def _next_chunk(self, job: int, inputs: deque[EmbedInput]) -> InputChunk:
        assert self.chunk_tokens
        end = min(self._long_position + self.chunk_tokens, len(inputs[0].tokens))
        piece = InputChunk(job, inputs[0], LONG_SEQUENCE, self._long_position, end)
        self.long_job, self._long_position = (None, 0) if piece.is_last else (job, end)
        if piece.is_last:
            inputs.popleft()
        self._end_turn(job)
        return piece

    def _end_turn(self, job: int) -> None:
        if inputs := self._turns.pop(job):
            self._turns[job] = inputs
        else:
            del self._groups[job]
