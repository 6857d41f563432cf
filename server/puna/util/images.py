"""Image files: the limits on them, and their pixels. Pillow is imported with the first one."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from puna.errors import BadRequestError

if TYPE_CHECKING:
    from PIL.Image import Image

LARGEST_FILE = 32 * 2**20
MOST_IMAGES = 100
MOST_PIXELS = 64_000_000
MOST_PIXELS_IN_ALL = 512_000_000
NARROWEST = 200  # times as long as wide; a projector would scale a narrower one to nothing

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_LONGEST_SIDE = 4096  # more than any projector looks at
_TOO_MANY_PIXELS = f"is over the limit of {MOST_PIXELS // 10**6} megapixels"

# Pillow's own limit is above ours, and would only repeat it.
warnings.filterwarnings("ignore", message=".*could be decompression bomb")


def check_images(files: Sequence[bytes]) -> None:
    """All that can be told without decoding them."""
    if len(files) > MOST_IMAGES:
        raise BadRequestError(
            f"images: the request has {len(files)}, which is over the limit of {MOST_IMAGES}"
        )
    pixels = 0
    for index, data in enumerate(files):
        with blaming_image(index), _opened(data) as image:
            pixels += image.width * image.height
    if pixels > MOST_PIXELS_IN_ALL:
        raise BadRequestError(
            f"images: together they are over the limit of {MOST_PIXELS_IN_ALL // 10**6} megapixels"
        )


def read_pixels(data: bytes) -> "Image":
    """In RGB, upright, and on white where it is transparent. Of an animation, the first frame."""
    from PIL import Image, ImageOps

    with _opened(data) as stored:
        stored.draft(None, (_LONGEST_SIDE, _LONGEST_SIDE))
        image = ImageOps.exif_transpose(stored)
        if image.mode == "I;16":  # `convert` would clip it to white
            image = image.point(lambda value: value / 257).convert("L")
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        if image.mode == "RGB":
            return image
        page = Image.new("RGB", image.size, "white")
        page.paste(image, mask=image)
        return page


@contextmanager
def blaming_image(index: int) -> Iterator[None]:
    """Errors about an image read on from its name."""
    try:
        yield
    except BadRequestError as error:
        raise BadRequestError(f"images: image {index + 1} of the request {error}") from None


@contextmanager
def _opened(data: bytes) -> Iterator["Image"]:
    from PIL import Image, UnidentifiedImageError

    if len(data) > LARGEST_FILE:
        raise BadRequestError(f"is over the limit of {LARGEST_FILE >> 20} MiB")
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
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise BadRequestError(f"is damaged: {str(error)[:200]}") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise BadRequestError(f"{_TOO_MANY_PIXELS}: it is {width} by {height}")
    if max(width, height) > NARROWEST * min(width, height):
        raise BadRequestError(
            f"is {width} by {height}, and one side may be at most {NARROWEST} times the other"
        )
