"""What a model's worker does to prepare a request, away from its step loop."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import assert_never

from puna.llama.vocabulary import Vocabulary
from puna.types import Grammar
from puna.worker.channel import Parent
from puna.worker.grammars import Grammars
from puna.worker.messages import Detokenize, EncodePieces, EncodePrompt, LayOutImages, Tokenize
from puna.worker.scoring import write_tokens
from puna.worker.scoring_messages import WriteTokens
from puna.worker.vision import VisionEncoder

# Below this length, handing a text to another thread costs more than tokenising it.
_QUICK_LENGTH = 2048

TextRequest = (
    EncodePrompt | EncodePieces | LayOutImages | Tokenize | Detokenize | Grammar | WriteTokens
)


class Preprocessor:
    def __init__(
        self,
        parent: Parent,
        vocabulary: Vocabulary,
        grammars: Grammars,
        vision_encoder: VisionEncoder,
    ) -> None:
        self._parent = parent
        self._vocabulary = vocabulary
        self._grammars = grammars
        self._vision_encoder = vision_encoder
        self._pool = ThreadPoolExecutor(2)
        self._compilers = ThreadPoolExecutor(2)  # apart, as a grammar can take seconds

    def dispatch(self, request_id: int, request: TextRequest) -> None:
        match request:
            case EncodePrompt() if request.context and not request.prompt.text:
                self._answer(request_id, len(request.context), partial(self._ids, request.context))
            case EncodePrompt():
                length = len(request.prompt.text) + len(request.context)
                self._answer(request_id, length, partial(self._encode, request))
            case EncodePieces():
                self._pool.submit(self._parent.answer, request_id, partial(self._pieces, request))
            case LayOutImages():
                lay_out = partial(self._vision_encoder.lay_out, request.files)
                self._vision_encoder.thread.submit(self._parent.answer, request_id, lay_out)
            case Tokenize():
                self._answer(request_id, len(request.text), partial(self._tokenize, request))
            case Detokenize():
                self._answer(request_id, len(request.tokens), partial(self._detokenize, request))
            case Grammar():
                work = partial(self._grammars.compile, request)
                self._compilers.submit(self._parent.answer, request_id, work)
            case WriteTokens():
                write = partial(write_tokens, self._vocabulary, request)
                self._answer(request_id, len(request.text), write)
            case _:
                assert_never(request)

    def _answer(self, request_id: int, length: int, work: Callable[[], object]) -> None:
        if length < _QUICK_LENGTH:
            self._parent.answer(request_id, work)
        else:
            self._pool.submit(self._parent.answer, request_id, work)

    def _ids(self, prompt: list[int]) -> list[int]:
        """A prompt of token ids is used as it is, without even a BOS."""
        self._vocabulary.check(prompt, "prompt")
        return prompt

    def _encode(self, request: EncodePrompt) -> list[int]:
        self._vocabulary.check(request.context, "context")
        return self._vocabulary.encode_prompt(request.prompt, request.context)

    def _pieces(self, request: EncodePieces) -> list[list[int]]:
        first, *later = request.pieces
        opening = self._encode(EncodePrompt(first, request.context))
        return [opening, *map(self._vocabulary.encode_piece, later)]

    def _tokenize(self, request: Tokenize) -> tuple[list[int], list[bytes]]:
        tokens = self._vocabulary.tokenize(
            request.text, add_special=request.add_special, parse_special=request.parse_special
        )
        return tokens, list(map(self._vocabulary.piece, tokens)) if request.with_pieces else []

    def _detokenize(self, request: Detokenize) -> str:
        self._vocabulary.check(request.tokens, "tokens")
        return self._vocabulary.detokenize(request.tokens)
