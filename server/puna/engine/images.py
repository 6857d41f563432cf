"""Images as parts of a prompt.

Each cell of a tile stands in the prompt as a token beyond any vocabulary, made from the hash of the
image's file. So slots and snapshots match images as they match text.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from puna.engine.job import Span
from puna.errors import BadRequestError
from puna.images import read_pixels
from puna.types import FIRST_IMAGE_TOKEN, ImageLayout, PlacedImage

if TYPE_CHECKING:  # only a worker with a projector loads its library
    from puna.llama.projector import Projector, Rows, Tile

_REMEMBERED_SIZES = 1024


@dataclass(eq=False, slots=True)
class RequestImage:
    """One image of a request. Its pixels are read only if a tile of it is not cached."""

    placed: PlacedImage
    projector: Projector
    _parts: list[Tile | list[int]] = field(default_factory=list)

    def encode(self, index: int) -> Rows:
        if not (parts := self._parts):
            pixels = read_pixels(self.placed.data)
            parts = self.projector.cut(pixels.size, pixels.tobytes())
        tile = parts[index]
        assert not isinstance(tile, list)
        is_last = all(isinstance(part, list) for part in parts[index + 1 :])
        self._parts = [] if is_last else parts  # they take tens of megabytes
        return self.projector.encode(tile)


@dataclass(frozen=True, eq=False, slots=True)
class PlacedTile:
    """A tile at its place in a prompt."""

    span: Span
    tile: Tile
    image: RequestImage
    index: int  # among the picture's parts

    @property
    def key(self) -> tuple[bytes, int]:
        return self.image.placed.layout.digest, self.index


class ImagePreprocessor:
    """Safe on any thread."""

    def __init__(self, projector: Projector, batch_size: int) -> None:
        self.projector = projector
        self._batch_size = batch_size
        self._sizes: dict[bytes, tuple[int, int]] = {}  # of files that are known to be sound

    def lay_out(self, data: bytes) -> ImageLayout:
        """Raises BadRequestError, with a message that reads on from the image's name."""
        digest = hashlib.sha256(data).digest()
        size = self._sizes.get(digest) or read_pixels(data).size
        if len(self._sizes) >= _REMEMBERED_SIZES:
            self._sizes.clear()
        self._sizes[digest] = size
        tokens: list[int] = []
        for index, part in enumerate(self.projector.cut(size)):
            if isinstance(part, list):
                tokens += part
            elif part.is_causal or part.length <= self._batch_size:
                tokens += _placeholder_tokens(digest, index, part.length)
            else:
                raise BadRequestError(
                    f"needs a batch of {part.length} tokens, and the model was loaded with "
                    f"{self._batch_size}; unload it, and raise num_batch"
                )
        return ImageLayout(digest, size, tokens)

    def placed_tiles(self, images: Sequence[PlacedImage]) -> list[PlacedTile]:
        placed_tiles = []
        for placed in images:
            image, start = RequestImage(placed, self.projector), placed.start
            for index, part in enumerate(self.projector.cut(placed.layout.size)):
                if isinstance(part, list):
                    start += len(part)
                    continue
                span = Span(start, start + part.length, part.is_causal)
                placed_tiles.append(PlacedTile(span, part, image, index))
                start = span.end
        return placed_tiles


def _placeholder_tokens(digest: bytes, index: int, length: int) -> list[int]:
    stream = hashlib.shake_256(digest + struct.pack("<II", index, length)).digest(4 * length)
    return [FIRST_IMAGE_TOKEN | bits for bits in struct.unpack(f"<{length}I", stream)]
