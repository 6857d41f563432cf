"""One request to embed or rank: its inputs as they are read, and its vectors as they come."""

import numpy as np

from puna.engine.embedding.inputs import PairInputs, TextInputs
from puna.engine.embedding.packing import EmbedInput, InputChunk
from puna.errors import BadRequestError
from puna.llama.embedding_context import VectorRows
from puna.worker.embedding_messages import Embed, Embedded, Vectors

_MESSAGE_BYTES = 2**16  # each wakes the front, which takes a core from the compute threads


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
