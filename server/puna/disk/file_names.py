"""The names under which files are uploaded."""

import re
from pathlib import PurePosixPath

from puna.errors import ModelFileError

_ESCAPE = re.compile(r"^(?:[A-Za-z]:)?/|(?:^|/)\.\.(?:/|$)|\x00")


def relative_path(name: str) -> PurePosixPath:
    text = name.replace("\\", "/")
    if _ESCAPE.search(text):
        raise ModelFileError(f"{name[:200]!r} is not a path inside the model's folder")
    return PurePosixPath(text)
