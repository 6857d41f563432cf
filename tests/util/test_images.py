from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from puna.errors import BadRequestError
from puna.util.images import MAX_IMAGE_BYTES, check_images, read_pixels
from tests.support.attachments import image_file, saved

KINDS = ["PNG", "JPEG", "WEBP", "GIF", "BMP"]
RED, WHITE = (255, 0, 0), (255, 255, 255)


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_gives_the_same_pixels(kind):
    image = read_pixels(saved(Image.new("RGB", (9, 5), RED), kind))
    assert (image.mode, image.size) == ("RGB", (9, 5))
    assert image.getpixel((4, 2)) == pytest.approx(RED, abs=3)


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "seen"),
    [
        ("RGBA", (0, 0, 0, 0), "PNG", WHITE),
        ("LA", (0, 255), "PNG", (0, 0, 0)),
        ("I;16", 257 * 100, "PNG", (100, 100, 100)),
        ("CMYK", (0, 255, 255, 0), "JPEG", RED),
    ],
)
def test_colours_are_those_that_a_viewer_shows(mode, colour, kind, seen):
    image = read_pixels(saved(Image.new(mode, (4, 4), colour), kind))
    assert image.getpixel((0, 0)) == pytest.approx(seen, abs=3)


def test_a_photo_is_turned_upright_and_a_large_one_scaled():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert read_pixels(saved(Image.new("L", (8192, 64)), "JPEG", exif=exif)).size == (32, 4096)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: [image_file(0)] * 101, "has 101, which is over the limit of 100"),
        (lambda: [image_file(0) + bytes(MAX_IMAGE_BYTES)], "32 MiB"),
        (lambda: [saved(Image.new("1", (8000, 8000)), "BMP")] * 9, "512 megapixels"),
        (lambda: [b"GIF89a\xff\xff\xff\xff\0\0\0,\0\0\0\0\1\0\1\0\0\2"], "64 megapixels"),
        (lambda: [image_file(0, (201, 1))], "201 by 1"),
        (lambda: [image_file(0, kind="TIFF")], "is not a PNG"),
    ],
)
def test_what_is_past_a_limit_is_refused_by_its_header(make, named):
    with pytest.raises(BadRequestError, match=named):
        check_images(make())


@settings(max_examples=150)
@given(
    st.sampled_from(KINDS), st.integers(0, 200), st.binary(min_size=1, max_size=2), st.booleans()
)
def test_a_damaged_file_is_read_or_refused(kind, place, junk, is_cut):
    data = image_file(0, (8, 8), kind)
    with suppress(BadRequestError):
        image = read_pixels(data[:place] + junk + (b"" if is_cut else data[place + len(junk) :]))
        assert len(image.tobytes()) == 3 * image.width * image.height
