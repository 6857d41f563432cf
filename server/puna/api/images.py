"""Images as clients send them: in base64, bare or as a data: URL."""

import binascii
import re

from puna.errors import BadRequestError

_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_OTHER_URL = re.compile(r"[a-z][a-z0-9+.-]{0,31}:", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode_images(texts: list[str], field: str) -> tuple[bytes, ...]:
    return tuple(decode_image(text, f"{field}[{index}]") for index, text in enumerate(texts))


def decode_image(text: str, field: str) -> bytes:
    """The image's file. Line breaks, the URL-safe alphabet and missing padding are all accepted."""
    if header := _DATA_URL.match(text):
        text = text[header.end() :]
    elif _OTHER_URL.match(text):
        raise BadRequestError(f"{field}: Puna fetches no URL; send the image itself, in base64")
    digits = text.encode(errors="replace").translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        data = binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise BadRequestError(f"{field}: the image is not valid base64") from None
    if not data:
        raise BadRequestError(f"{field}: the image is empty")
    return data
