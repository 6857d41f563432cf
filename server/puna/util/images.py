"""Checks image files against the limits, and decodes them. Pillow is imported on first use."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from puna.errors import BadRequestError

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGE_BYTES = 32 * 2**20
MAX_IMAGES = 100
MAX_PIXELS = 64_000_000
MAX_TOTAL_PIXELS = 512_000_000
_MAX_RATIO = 200  # A projector would scale a narrower image's short side to nothing.

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_MAX_SIDE = 4096  # No projector looks at more.
_TOO_MANY_PIXELS = f"is over the limit of {MAX_PIXELS // 10**6} megapixels"

# Pillow warns about images that are over our own limit too, and so are refused anyway.
warnings.filterwarnings("ignore", message=".*could be decompression bomb")


def check_images(files: Sequence[bytes]) -> None:
    """Checks all that can be known without decoding the pixels."""
    if len(files) > MAX_IMAGES:
        raise BadRequestError(
            f"images: the request has {len(files)}, which is over the limit of {MAX_IMAGES}"
        )
    pixels = 0
    for index, data in enumerate(files):
        with blaming_image(index), _opened(data) as image:
            pixels += image.width * image.height
    if pixels > MAX_TOTAL_PIXELS:
        raise BadRequestError(
            f"images: together they are over the limit of {MAX_TOTAL_PIXELS // 10**6} megapixels"
        )


def read_pixels(data: bytes) -> "Image":
    """Returns the first frame in RGB, turned upright, and with white behind any transparency."""
    from PIL import Image, ImageOps

    with _opened(data) as stored:
        stored.draft(None, (_MAX_SIDE, _MAX_SIDE))
        image = ImageOps.exif_transpose(stored)
        if image.mode == "I;16":  # `convert` would clip 16-bit grey to white.
            image = image.point(lambda value: value / 257).convert("L")
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.thumbnail((_MAX_SIDE, _MAX_SIDE))
        if image.mode == "RGB":
            return image
        page = Image.new("RGB", image.size, "white")
        page.paste(image, mask=image)
        return page


@contextmanager
def blaming_image(index: int) -> Iterator[None]:
    """Puts the image's number before an error such as "is damaged"."""
    try:
        yield
    except BadRequestError as error:
        raise BadRequestError(f"images: image {index + 1} of the request {error}") from None


@contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    if len(data) > MAX_IMAGE_BYTES:
        raise BadRequestError(f"is over the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            _check_size(*image.size)
            yield image
    except BadRequestError:
        raise
    except UnidentifiedImageError:
        raise BadRequestError("is not a PNG, JPEG, WebP, GIF or BMP file") from None
    except Image.DecompressionBombError:
        raise BadRequestError(_TOO_MANY_PIXELS) from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise BadRequestError(f"is damaged: {str(error)[:200]}") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadRequestError(f"{_TOO_MANY_PIXELS}: it is {width} by {height}")
    if max(width, height) > _MAX_RATIO * min(width, height):
        raise BadRequestError(
            f"is {width} by {height}, and one side may be at most {_MAX_RATIO} times the other"
        )
