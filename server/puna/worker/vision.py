"""A worker's projector, and its answers about images."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from puna.engine.images import ImagePreprocessor, PlacedTile
from puna.errors import BadRequestError, PunaError
from puna.images import blaming_image
from puna.llama.log import Buffer
from puna.llama.model import LlamaModel
from puna.types import ImageLayout, PlacedImage
from puna.worker.messages import EngineSetup, ProjectorFile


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
