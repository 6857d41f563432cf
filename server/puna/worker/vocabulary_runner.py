"""The runner that turns text into tokens and back. It needs no weights, so every worker has one."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from puna.ipc.channel import Parent
from puna.llama.model import LlamaModel
from puna.messages.score import WriteTokens
from puna.messages.worker import Detokenize, EncodePieces, EncodePrompt, Tokenize, Tokenized
from puna.worker.runner import Runner
from puna.worker.score_runner import write_tokens

# Below this length, handing a text to another thread costs more than tokenising it.
_SHORT_LENGTH = 2048


class VocabularyRunner(Runner):
    def __init__(self, parent: Parent, model: LlamaModel) -> None:
        self._parent = parent
        self._model = model  # The vocabulary points into the model, which must outlive it.
        self._vocabulary = model.vocabulary
        self._threads = ThreadPoolExecutor(2)

    def take(self, request_id: int, request: object) -> bool:
        answer = partial(self._answer, request_id)
        match request:
            case EncodePrompt() if request.context and not request.prompt.text:
                answer(partial(self._checked_ids, request.context), len(request.context))
            case EncodePrompt():
                length = len(request.prompt.text) + len(request.context)
                answer(partial(self._encode, request), length)
            case EncodePieces():
                answer(partial(self._encode_pieces, request), _SHORT_LENGTH)
            case Tokenize():
                answer(partial(self._tokenize, request), len(request.text))
            case Detokenize():
                answer(partial(self._detokenize, request), len(request.tokens))
            case WriteTokens():
                answer(partial(write_tokens, self._vocabulary, request), len(request.text))
            case _:
                return False
        return True

    def _answer(self, request_id: int, work: Callable[[], object], length: int) -> None:
        if length < _SHORT_LENGTH:
            self._parent.answer(request_id, work)
        else:
            self._threads.submit(self._parent.answer, request_id, work)

    def _checked_ids(self, prompt: list[int]) -> list[int]:
        """A prompt of token ids is used as it is, without even a BOS."""
        self._vocabulary.check(prompt, "prompt")
        return prompt

    def _encode(self, request: EncodePrompt) -> list[int]:
        self._vocabulary.check(request.context, "context")
        return self._vocabulary.encode_prompt(request.prompt, request.context)

    def _encode_pieces(self, request: EncodePieces) -> list[list[int]]:
        first, *later = request.pieces
        opening = self._encode(EncodePrompt(first, request.context))
        return [opening, *map(self._vocabulary.encode_piece, later)]

    def _tokenize(self, request: Tokenize) -> Tokenized:
        tokens = self._vocabulary.tokenize(
            request.text, add_special=request.add_special, parse_special=request.parse_special
        )
        pieces = list(map(self._vocabulary.piece, tokens)) if request.with_pieces else []
        return Tokenized(tokens, pieces)

    def _detokenize(self, request: Detokenize) -> str:
        self._vocabulary.check(request.tokens, "tokens")
        return self._vocabulary.detokenize(request.tokens)
