"""Files named by their SHA-256. One is either whole or not there."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from puna.errors import BadRequestError

_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")


def parse_digest(text: str) -> str:
    match = _DIGEST.fullmatch(text)
    if not match:
        raise BadRequestError(
            f"invalid digest {text[:100]!r}: it must be sha256: and 64 hex digits"
        )
    return f"sha256:{match[1].lower()}"


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


class Draft:
    """A file being written, which gets its name only when it is complete."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"

    def write(self, data: bytes) -> int:
        self._hash.update(data)
        return self._file.write(data)

    def publish(self, destination: Path) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(self._path, destination)  # a rename, unless the store spans file systems


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, digest: str) -> Path:
        return self._folder / parse_digest(digest).replace(":", "-")

    def has(self, digest: str) -> bool:
        return self.path(digest).is_file()

    @contextmanager
    def draft(self) -> Iterator[Draft]:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"puna-{uuid.uuid4().hex}-partial"
        try:
            with path.open("xb") as file:
                yield Draft(path, file)
        finally:
            path.unlink(missing_ok=True)

    def add(self, data: bytes) -> str:
        with self.draft() as draft:
            draft.write(data)
            draft.publish(self.path(draft.digest))
            return draft.digest

    def add_file(self, source: Path) -> str:
        with source.open("rb") as file, self.draft() as draft:
            shutil.copyfileobj(file, draft, 2**20)
            draft.publish(self.path(draft.digest))
            return draft.digest
