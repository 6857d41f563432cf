"""Reads the API key. One that cannot be used is an error, and no error repeats it."""

import json
from pathlib import Path

from puna.errors import PunaError

_LONGEST_KEY = 4096
_LARGEST_KEY_FILE = 2**16


def read_api_key(given: str, file: Path | None) -> str:
    """Empty only if neither PUNA_API_KEY nor PUNA_API_KEY_FILE is set."""
    if file is None:
        return given and _checked_key(given, "PUNA_API_KEY")
    source = f"PUNA_API_KEY_FILE ({file})"
    key = _checked_key(_read_key_file(file, source), source)
    if given and given != key:
        raise PunaError(f"PUNA_API_KEY and {source} have different keys; set only one of them")
    return key


def _read_key_file(file: Path, source: str) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(_LARGEST_KEY_FILE)
    except OSError as error:
        raise PunaError(f"{source} cannot be read: {error.strerror}") from None
    # It tells UTF-8 from UTF-16 and UTF-32, marked or not, in any text that starts with ASCII.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.strip().strip("\"'").strip()  # cmd.exe's echo keeps the quotes


def _checked_key(key: str, source: str) -> str:
    if not key:
        raise PunaError(f"{source} is empty; put a key in it, or unset it to serve without one")
    if len(key.splitlines()) > 1:
        raise PunaError(f"{source} must be the key alone, on one line")
    if not (key.isascii() and key.isprintable() and len(key) <= _LONGEST_KEY):
        raise PunaError(
            f"{source} must be at most {_LONGEST_KEY} printable ASCII characters, "
            "or clients could not send it in a header"
        )
    return key
