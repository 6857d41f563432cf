"""Turns the bytes of a user's file into text."""

import json
from collections.abc import Callable

from puna.errors import BadRequestError


def decode_text(data: bytes, name: str = "", *, warn: Callable[[str], None] | None = None) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and keeps line breaks.

    Any other encoding could only be guessed, so it is refused. The error gives `name` and the line.
    With `warn`, for text that is only passed on, nothing is refused and bad bytes become U+FFFD.
    Without a mark, UTF-16 and UTF-32 are recognised by a first character below U+0100.
    """
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        cause = f"not valid {encoding.removesuffix('-sig').upper()}"
        if warn:
            warn(
                f"{name} is {cause} (first at byte {error.start}); "
                "what could not be read became U+FFFD"
            )
            return data.decode(encoding, "replace")
        before = error.object[: error.start].decode(encoding)
    else:
        if warn or "\0" not in text:
            return text
        before = text.partition("\0")[0]
        cause = "binary, or UTF-16 or 32 with no byte order mark (it has a NUL byte)"
    line = with_plain_newlines(before).count("\n") + 1
    where = f"{name}: line {line}" if name else f"line {line}"
    raise BadRequestError(f"{where}: the text is {cause}; save the file as UTF-8")


def with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
