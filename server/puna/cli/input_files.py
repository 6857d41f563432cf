"""The files that a user gives a command: texts, and the pictures and recordings that a prompt
names.
"""

import base64
import json
import os
import re
import sys
from pathlib import Path
from typing import BinaryIO

from puna.cli.terminal import tell, warn
from puna.errors import PunaError
from puna.limits import LARGEST_BODY
from puna.store.modelfile import with_plain_newlines
from puna.util.images import LARGEST_FILE

_LONGEST_PATH = 1024
_ENDING = re.compile(r"\.(?:jpe?g|png|webp|gif|bmp|wav)\b", re.IGNORECASE)
_START = re.compile(r"(?<![\w./~])(?:~|\.{1,2})?/")
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|BM|RIFF....(?:WEBP|WAVE)", re.DOTALL)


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


def named_files(text: str) -> dict[str, Path]:
    """Each file by its spelling, which may have spaces, escaped as by a shell or not."""
    files = {}
    for ending in _ENDING.finditer(text):
        for start in _START.finditer(text, max(0, ending.end() - _LONGEST_PATH), ending.start()):
            spelling = text[start.start() : ending.end()]
            path = Path(re.sub(r"\\(.)", r"\1", spelling)).expanduser()
            if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
                files[spelling] = path
                break
    return files


def attach(text: str) -> tuple[str, list[str]]:
    """The text without the paths, and the files in base64."""
    encoded = []
    for spelling, path in named_files(text).items():
        if path.stat().st_size > LARGEST_FILE:
            raise PunaError(f"{path} is over the limit of {LARGEST_FILE >> 20} MiB")
        data = path.read_bytes()
        if not _SIGNATURE.match(data):
            raise PunaError(f"{path} is not a JPEG, PNG, WebP, GIF, BMP or WAV file")
        tell(f"Added {'audio' if path.suffix.lower() == '.wav' else 'image'} '{path}'")
        encoded.append(base64.b64encode(data).decode())
        text = re.sub(rf"(['\"]?){re.escape(spelling)}\1", "", text).strip()
    return text, encoded
