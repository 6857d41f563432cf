"""A user's text, however it was saved."""

import json
import sys
from pathlib import Path
from typing import BinaryIO

from puna.cli.terminal import warn
from puna.errors import PunaError
from puna.limits import LARGEST_BODY
from puna.store.modelfile.contents import with_plain_newlines


def read_file(path: Path, *, keeps_line_breaks: bool = False) -> str:
    """Standard input, for `-`."""
    with sys.stdin.buffer if path == Path("-") else path.open("rb") as stream:
        return (_decode if keeps_line_breaks else read_text)(stream, str(path))


def read_text(stream: BinaryIO, name: str) -> str:
    return with_plain_newlines(_decode(stream, name))


def _decode(stream: BinaryIO, name: str) -> str:
    data = stream.read(LARGEST_BODY + 1)
    if len(data) > LARGEST_BODY:
        raise PunaError(f"{name} is over the limit of {LARGEST_BODY >> 20} MiB")
    encoding = json.detect_encoding(data)  # UTF-8, 16 or 32, with a BOM or without
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data.decode(encoding, "replace")
        warn(
            f"{name} is not valid {encoding.removesuffix('-sig').upper()} (first at byte "
            f"{error.start}); what could not be read became U+FFFD"
        )
    return text
