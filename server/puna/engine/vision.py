"""Lays images out in a prompt, and encodes their tiles on a thread so that no step waits.

Each cell of a tile stands in the prompt as a token beyond any vocabulary, made from the hash of the
image's file. So slots and snapshots match images as they match text.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from puna.engine.job import Job, Span
from puna.engine.scheduler import Scheduler
from puna.errors import BadRequestError, PunaError
from puna.messages.generate import FIRST_IMAGE_TOKEN, ImageLayout, PlacedImage
from puna.util.images import read_pixels

if TYPE_CHECKING:  # Only a worker with a projector loads its library.
    from puna.llama.projector import Projector, Rows, Tile

_CACHED_SIZES = 1024

# Encoding only this far ahead lets jobs take turns, and wastes little on a cancelled one.
_TILES_AHEAD = 2
_KEPT_BYTES = 64 * 2**20  # Embeddings are kept for an image that returns after another prefix.
_WAIT_SECONDS = 0.02  # After this wait, the loop looks at requests and cancellations.

# The key has the owner, or the time to encode an image would tell whether another client sent it.
_Key = tuple[str | None, tuple[bytes, int]]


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
        self._parts = [] if is_last else parts  # They take tens of megabytes.
        return self.projector.encode(tile)


@dataclass(frozen=True, eq=False, slots=True)
class PlacedTile:
    """A tile at its place in a prompt."""

    span: Span
    tile: Tile
    image: RequestImage
    index: int  # This is its place among the image's parts.

    @property
    def key(self) -> tuple[bytes, int]:
        return self.image.placed.layout.digest, self.index


class ImagePreprocessor:
    """Works out which tokens and tiles an image takes in a prompt. It is thread-safe."""

    def __init__(self, projector: Projector, batch_size: int) -> None:
        self.projector = projector
        self._batch_size = batch_size
        self._sizes: dict[bytes, tuple[int, int]] = {}  # These files have decoded without error.

    def lay_out(self, data: bytes) -> ImageLayout:
        """Raises BadRequestError, with a message that is written to follow the image's name."""
        digest = hashlib.sha256(data).digest()
        size = self._sizes.get(digest) or read_pixels(data).size
        if len(self._sizes) >= _CACHED_SIZES:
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


@dataclass(slots=True)
class _Encoding:
    rows: Future[Rows]
    may_be_kept: bool


class TileEncoder:
    """Encodes the tiles that running jobs will need next. Call it from the step loop only."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._placed_tiles: dict[Job, dict[Span, PlacedTile]] = {}
        self._encodings: dict[_Key, _Encoding] = {}  # The least recently used comes first.
        self._thread: ThreadPoolExecutor | None = None

    def add(self, job: Job, placed_tiles: Collection[PlacedTile]) -> None:
        if placed_tiles:
            job.spans = [placed.span for placed in placed_tiles]
            self._placed_tiles[job] = dict(zip(job.spans, placed_tiles, strict=True))

    def remove(self, job: Job) -> None:
        if self._placed_tiles.pop(job, None):
            self.work(may_wait=False)

    def placed_tiles(self, job: Job) -> dict[Span, PlacedTile]:
        return self._placed_tiles.get(job, {})

    def rows(self, job: Job, placed: PlacedTile) -> Rows:
        """The embeddings of a tile whose span `is_encoded`. Raises PunaError if encoding failed."""
        encoded = self._encodings[job.owner, placed.key].rows
        if error := encoded.exception():
            cause = str(error) or type(error).__name__
            raise PunaError(f"an image could not be encoded: {cause}")
        if len(encoded.result()) != placed.tile.length:
            raise PunaError("the projector gave an image another number of tokens than it foretold")
        return encoded.result()

    def forget_all(self) -> None:
        for encoding in self._encodings.values():
            encoding.may_be_kept = False
        self.work(may_wait=False)

    def work(self, *, may_wait: bool) -> None:
        """Start encoding the next tiles, and mark the spans that are ready to be computed."""
        ahead = list(self._wanted())
        wanted = {placed: self._encoding(job, placed) for job, placed in ahead}
        self._drop_all_but({(job.owner, placed.key) for job, placed in ahead})
        pending = [each.rows for each in wanted.values() if not each.rows.done()]
        if pending and may_wait:
            wait(pending, _WAIT_SECONDS, FIRST_COMPLETED)
        for placed_tiles in self._placed_tiles.values():
            for span, placed in placed_tiles.items():
                span.is_encoded = placed in wanted and wanted[placed].rows.done()
        if self._thread and not pending:
            # Its compute threads end with it. While they exist, OpenMP counts more threads than
            # cores, and makes those of the step loop sleep where they would spin.
            self._thread.shutdown(wait=False)
            self._thread = None

    def _wanted(self) -> Iterator[tuple[Job, PlacedTile]]:
        for job, placed_tiles in self._placed_tiles.items():
            if job in self._scheduler.running and not job.is_restoring:
                computed = self._scheduler.computed(job)
                ahead = (placed for span, placed in placed_tiles.items() if span.end > computed)
                yield from ((job, placed) for placed in islice(ahead, _TILES_AHEAD))

    def _encoding(self, job: Job, placed: PlacedTile) -> _Encoding:
        encoding = self._encodings.pop((job.owner, placed.key), None)
        if not encoding:
            self._thread = self._thread or ThreadPoolExecutor(1)
            rows = self._thread.submit(placed.image.encode, placed.index)
            encoding = _Encoding(rows, may_be_kept=not job.is_ephemeral)
        self._encodings[job.owner, placed.key] = encoding
        return encoding

    def _drop_all_but(self, wanted: set[_Key]) -> None:
        """Cancel the encodings that no job needs, but keep finished ones while there is room."""
        room = _KEPT_BYTES
        for key, encoding in reversed(list(self._encodings.items())):
            if key in wanted:
                continue
            rows = encoding.rows
            if encoding.may_be_kept and rows.done() and not rows.exception():
                room -= rows.result().nbytes
                if room >= 0:
                    continue
            rows.cancel()
            del self._encodings[key]
