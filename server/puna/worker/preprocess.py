"""What a model's worker does to prepare a request, away from its step loop: it tokenises, compiles
grammars and lays out images.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, assert_never

from puna.engine.grammar.matcher import GrammarMatcher
from puna.engine.vision import ImagePreprocessor, PlacedTile
from puna.errors import BadRequestError, PunaError
from puna.ipc.channel import Parent
from puna.llama.log import Buffer
from puna.llama.model import LlamaModel
from puna.llama.vocabulary import Vocabulary
from puna.messages.generate import Grammar, ImageLayout, PlacedImage
from puna.messages.score import WriteTokens
from puna.messages.worker import (
    Detokenize,
    EncodePieces,
    EncodePrompt,
    EngineSetup,
    LayOutImages,
    ProjectorFile,
    Tokenize,
)
from puna.util.images import blaming_image
from puna.worker.score_runner import write_tokens

if TYPE_CHECKING:
    from puna.engine.grammar.compiler import GrammarCompiler

# Below this length, handing a text to another thread costs more than tokenising it.
_QUICK_LENGTH = 2048

TextRequest = (
    EncodePrompt | EncodePieces | LayOutImages | Tokenize | Detokenize | Grammar | WriteTokens
)


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiler: GrammarCompiler | None = None
        self._starting = threading.Lock()

    def compile(self, grammar: Grammar) -> None:
        """So that `matcher` will be quick."""
        self.matcher(grammar)

    def matcher(self, grammar: Grammar) -> GrammarMatcher:
        from puna.engine.grammar.compiler import GrammarCompiler

        with self._starting:
            self._compiler = self._compiler or GrammarCompiler(self._vocabulary)
        return self._compiler.matcher(grammar)


class VisionEncoder:
    """A model whose projector cannot be loaded still reads text."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1)  # one, as a decoded image may take 250 MB
        self.buffers: list[Buffer] = []
        self._vision: ImagePreprocessor | None = None
        self._lack = "the model has no vision projector"

    def open(
        self, file: ProjectorFile | None, model: LlamaModel, setup: EngineSetup
    ) -> tuple[str, ...]:
        """Gives warnings."""
        if not file:
            return ()
        from puna.llama.projector import Projector  # it loads a library of its own

        try:
            projector = Projector(
                file.path, model, threads=setup.threads, batch_size=setup.batch_size
            )
        except PunaError as error:
            self._lack = f"the model's projector could not be loaded: {error}"
            return (f"Images are refused, because {self._lack}",)
        self._vision, self.buffers = (
            ImagePreprocessor(projector, setup.batch_size),
            projector.buffers,
        )
        if not projector.token_limit:
            return ()
        return (
            f"Images are scaled down to {projector.token_limit} tokens, as this model needs each "
            "in one batch. Load it with a larger num_batch for more detail.",
        )

    def lay_out(self, files: list[bytes]) -> list[ImageLayout]:
        vision, layouts = self._require_vision(), []
        for index, data in enumerate(files):
            with blaming_image(index):
                layouts.append(vision.lay_out(data))
        return layouts

    def placed_tiles(self, images: Sequence[PlacedImage]) -> list[PlacedTile]:
        return self._require_vision().placed_tiles(images) if images else []

    def _require_vision(self) -> ImagePreprocessor:
        if not self._vision:
            raise BadRequestError(f"images: {self._lack}")
        return self._vision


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
