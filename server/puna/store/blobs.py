"""Files named by their SHA-256. One is either whole or not there."""

import hashlib
import re
import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from puna.disk.drafts import Draft, draft_in, remove_abandoned_drafts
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


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, digest: str) -> Path:
        return self._folder / parse_digest(digest).replace(":", "-")

    def has(self, digest: str) -> bool:
        return self.path(digest).is_file()

    def draft(self) -> AbstractContextManager[Draft]:
        return draft_in(self._folder)

    def remove_abandoned_drafts(self) -> None:
        remove_abandoned_drafts(self._folder)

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
