"""A user's text, however it was saved."""

import json
from typing import BinaryIO

from puna.cli.terminal import warn
from puna.errors import PunaError
from puna.store.modelfile.contents import with_plain_newlines

_LARGEST_INPUT = 64 * 2**20  # the most that the server takes


def read_text(stream: BinaryIO, name: str) -> str:
    data = stream.read(_LARGEST_INPUT + 1)
    if len(data) > _LARGEST_INPUT:
        raise PunaError(f"{name} is over the limit of {_LARGEST_INPUT >> 20} MiB")
    encoding = json.detect_encoding(data)  # UTF-8, 16 or 32, with a BOM or without
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data.decode(encoding, "replace")
        warn(
            f"{name} is not valid {encoding.removesuffix('-sig').upper()} (first at byte "
            f"{error.start}); what could not be read became U+FFFD"
        )
    return with_plain_newlines(text)
