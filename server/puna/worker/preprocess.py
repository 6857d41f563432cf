"""Prepares the grammar and the images of a generation, away from the loop."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from puna.engine.grammar.matcher import GrammarMatcher
from puna.engine.vision import ImagePreprocessor, PlacedTile
from puna.errors import BadRequestError, PunaError
from puna.llama.log import Buffer
from puna.llama.model import LlamaModel
from puna.llama.vocabulary import Vocabulary
from puna.messages.generate import Grammar, ImageLayout, PlacedImage
from puna.messages.worker import EngineSetup, ProjectorFile
from puna.util.images import blaming_image

if TYPE_CHECKING:
    from puna.engine.grammar.compiler import GrammarCompiler


class Grammars:
    """Starts the grammar compiler at its first use, as most workers never need it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiler: GrammarCompiler | None = None
        self._starting = threading.Lock()

    def compile(self, grammar: Grammar) -> None:
        """Fill the compiler's cache, so that a later `matcher` is quick."""
        self.matcher(grammar)

    def matcher(self, grammar: Grammar) -> GrammarMatcher:
        from puna.engine.grammar.compiler import GrammarCompiler

        with self._starting:
            self._compiler = self._compiler or GrammarCompiler(self._vocabulary)
        return self._compiler.matcher(grammar)


class Images:
    """Opens the vision projector. Without one that loads, images are refused and text is not."""

    def __init__(self, file: ProjectorFile | None, model: LlamaModel, setup: EngineSetup) -> None:
        self.buffers: list[Buffer] = []
        self.warnings: list[str] = []
        self._preprocessor: ImagePreprocessor | None = None
        self._why_refused = "the model has no vision projector"
        if not file:
            return
        from puna.llama.projector import Projector  # It loads a library of its own.

        try:
            projector = Projector(
                file.path, model, threads=setup.threads, batch_size=setup.batch_size
            )
        except PunaError as error:
            self._why_refused = f"the model's projector could not be loaded: {error}"
            self.warnings.append(f"Images are refused, because {self._why_refused}")
            return
        self._preprocessor = ImagePreprocessor(projector, setup.batch_size)
        self.buffers = projector.buffers
        if projector.token_limit:
            self.warnings.append(
                f"Images are scaled down to {projector.token_limit} tokens, as this model needs "
                "each in one batch. Load it with a larger num_batch for more detail."
            )

    def lay_out(self, files: list[bytes]) -> list[ImageLayout]:
        preprocessor, layouts = self._require_preprocessor(), []
        for index, data in enumerate(files):
            with blaming_image(index):
                layouts.append(preprocessor.lay_out(data))
        return layouts

    def placed_tiles(self, images: Sequence[PlacedImage]) -> list[PlacedTile]:
        return self._require_preprocessor().placed_tiles(images) if images else []

    def _require_preprocessor(self) -> ImagePreprocessor:
        if not self._preprocessor:
            raise BadRequestError(f"images: {self._why_refused}")
        return self._preprocessor
