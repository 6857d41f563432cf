"""Reads the files that a user gives a command: texts, and images or audio named in a prompt."""

import base64
import os
import re
import sys
from pathlib import Path
from typing import BinaryIO

from puna.cli.terminal import print_stderr, warn
from puna.errors import PunaError
from puna.limits import MAX_BODY_BYTES
from puna.util.images import MAX_IMAGE_BYTES
from puna.util.text import decode_text

_MAX_PATH_LENGTH = 1024
_SUFFIX = re.compile(r"\.(?:jpe?g|png|webp|gif|bmp|wav)\b", re.IGNORECASE)
_PATH_START = re.compile(r"(?<![\w./~])(?:~|\.{1,2})?/")
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|BM|RIFF....(?:WEBP|WAVE)", re.DOTALL)


def read_file(path: Path) -> str:
    """Reads a text file, or standard input if the path is `-`."""
    with sys.stdin.buffer if path == Path("-") else path.open("rb") as stream:
        return read_text(stream, str(path))


def read_text(stream: BinaryIO, name: str) -> str:
    data = stream.read(MAX_BODY_BYTES + 1)
    if len(data) > MAX_BODY_BYTES:
        raise PunaError(f"{name} is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    return decode_text(data, name, warn=warn)


def named_files(text: str) -> dict[str, Path]:
    """Finds the files that a prompt names, keyed by their spelling. Spaces may be escaped."""
    files = {}
    for suffix in _SUFFIX.finditer(text):
        earliest = max(0, suffix.end() - _MAX_PATH_LENGTH)
        for start in _PATH_START.finditer(text, earliest, suffix.start()):
            spelling = text[start.start() : suffix.end()]
            path = Path(re.sub(r"\\(.)", r"\1", spelling)).expanduser()
            if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
                files[spelling] = path
                break
    return files


def attach(text: str) -> tuple[str, list[str] | None]:
    """Returns the text without the files' paths, and the files in base64."""
    encoded = []
    for spelling, path in named_files(text).items():
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise PunaError(f"{path} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB")
        data = path.read_bytes()
        if not _SIGNATURE.match(data):
            raise PunaError(f"{path} is not a JPEG, PNG, WebP, GIF, BMP or WAV file")
        print_stderr(f"Added {'audio' if path.suffix.lower() == '.wav' else 'image'} '{path}'")
        encoded.append(base64.b64encode(data).decode())
        text = re.sub(rf"(['\"]?){re.escape(spelling)}\1", "", text).strip()
    return text, encoded or None
