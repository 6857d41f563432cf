"""Tokenises the inputs of embedding models and rerankers, and packs them into shared batches."""

import re
from array import array
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from puna.errors import BadRequestError
from puna.llama.vocabulary import Vocabulary
from puna.util.marker_search import MarkerSearch

LONG_SEQUENCE = 0  # This sequence id is for the one input that is computed in chunks.

_CHARACTERS_PER_TOKEN = 8  # This first guess is on the high side.
# The rest of a text could still change this many tokens at the end of a part of it.
_UNSETTLED_TOKENS = 128
_PLACEHOLDER = re.compile(r"(\{query\}|\{document\})")
_QUERY, _DOCUMENT = "{query}", "{document}"


@dataclass(frozen=True, slots=True)
class EmbedInput:
    index: int  # This is its place in its request.
    tokens: Sequence[int]
    second_text: int = 0  # The document of a pair starts at this token.
    is_cut: bool = False


@dataclass(frozen=True, slots=True)
class InputChunk:
    """An input's part in one batch, which is all of it unless it is computed in chunks."""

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
    """Packs batches round-robin, one input from each job, so that no job starves another."""

    batch_tokens: int  # A longer input gets a batch of its own.
    sequences: int
    chunk_tokens: int | None  # A longer input is split, if the model allows that.
    long_job: int | None = None
    _long_position: int = 0
    _turns: dict[int, deque[EmbedInput]] = field(default_factory=dict)  # The first job is next.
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
        """A job with a long input is skipped while another long input occupies the KV cache."""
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


class TextInputs:
    """An embedding model's inputs. As in transformers, a special token in a text is that token."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._opening, self._closing = vocabulary.wrapping()

    def read(self, texts: Iterable[str | list[int]], limit: int, name: str) -> Iterator[EmbedInput]:
        """`name` is what an error calls a text, with {} for its index."""
        room = _room(limit, len(self._opening) + len(self._closing))
        for index, text in enumerate(texts):
            if isinstance(text, str):
                own = _first_tokens(self._vocabulary, text, room, parse_special=True)
            else:
                self._vocabulary.check(text, name.format(index))
                own = self._unwrapped(text)
            tokens = array("i", self._opening + own[:room] + self._closing)
            if not tokens:
                raise BadRequestError(
                    f"{name.format(index)}: this model cannot embed an empty text"
                )
            yield EmbedInput(index, tokens, is_cut=len(own) > room)

    def _unwrapped(self, tokens: list[int]) -> list[int]:
        start = len(self._opening) if tokens[:1] == self._opening else 0
        return tokens[start : -1 if tokens[-1:] == self._closing else None]


class PairInputs:
    """A reranker's inputs. A special token in a query or a document stays text."""

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._vocabulary = vocabulary
        self._plain = partial(vocabulary.tokenize, add_special=False, parse_special=False)
        # Its items alternate between plain text and control tokens.
        self._template = (
            MarkerSearch(vocabulary.special.control).split(template) if template else []
        )
        self._frame: list[str | list[int]]  # It holds the placeholders, and the tokens around them.
        if template:
            own = partial(vocabulary.tokenize, add_special=False, parse_special=True)
            parts = _PLACEHOLDER.split(template)
            self._frame = [part if part in (_QUERY, _DOCUMENT) else own(part) for part in parts]
        else:
            opening, closing = vocabulary.wrapping()
            self._frame = [opening, _QUERY, vocabulary.between_texts(), _DOCUMENT, closing]

    def read(
        self, query: str, documents: Iterable[str], limit: int, document_limit: int | None = None
    ) -> Iterator[EmbedInput]:
        room = _room(limit, sum(len(part) for part in self._frame if isinstance(part, list)))
        room //= max(1, self._frame.count(_QUERY), self._frame.count(_DOCUMENT))
        first = _first_tokens(self._vocabulary, query, room, parse_special=False)
        for index, document in enumerate(documents):
            second = _first_tokens(self._vocabulary, document, room, parse_special=False)
            is_whole = len(second) <= (document_limit or len(second))
            second = second[:document_limit]
            is_cut = len(first) + len(second) > room
            if self._template and is_whole and not is_cut:
                tokens = self._filled({_QUERY: query, _DOCUMENT: document})
                if len(tokens) <= limit:
                    yield EmbedInput(index, array("i", tokens))
                    continue
            kept = dict(zip((_QUERY, _DOCUMENT), _cut_longest(first, second, room), strict=True))
            parts = [kept[part] if isinstance(part, str) else part for part in self._frame]
            if not any(parts):
                raise BadRequestError(f"documents[{index}]: this model cannot rank an empty text")
            yield EmbedInput(index, array("i", chain(*parts)), sum(map(len, parts[:3])), is_cut)

    def _filled(self, texts: dict[str, str]) -> list[int]:
        """The filled template is tokenised whole, as a token may span the edge of a placeholder."""
        tokens: list[int] = []
        for index, part in enumerate(self._template):
            if index % 2:
                tokens.append(self._vocabulary.special.control[part])
            elif part:
                tokens += self._plain(_PLACEHOLDER.sub(lambda found: texts[found[0]], part))
        return tokens


def _room(limit: int, fixed: int) -> int:
    if limit <= fixed:
        raise BadRequestError(
            f"num_ctx {limit} leaves no room for a text, as this model adds {fixed} tokens to each"
        )
    return limit - fixed


def _first_tokens(
    vocabulary: Vocabulary, text: str, count: int, *, parse_special: bool
) -> list[int]:
    """Returns all of a text's tokens, or more than `count`, without tokenising a long tail."""
    enough = count + _UNSETTLED_TOKENS
    length = enough * _CHARACTERS_PER_TOKEN
    while True:
        tokens = vocabulary.tokenize(text[:length], add_special=False, parse_special=parse_special)
        if length >= len(text) or len(tokens) > enough:
            return tokens
        length *= 4


def _cut_longest(
    first: Sequence[int], second: Sequence[int], room: int
) -> tuple[Sequence[int], Sequence[int]]:
    """Truncate a pair as transformers does: the shorter text keeps up to half of the room."""
    if len(first) > len(second):
        second = second[: room // 2]
        return first[: room - len(second)], second
    first = first[: room // 2]
    return first, second[: room - len(first)]
