"""Files named by their SHA-256. One is either whole or not there."""

import errno
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from puna.disk.drafts import Draft, draft_in, remove_abandoned_drafts
from puna.disk.space import require_free_space, writing_in
from puna.errors import BadRequestError
from puna.store.strays import Strays

_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")


def parse_digest(text: str) -> str:
    match = _DIGEST.fullmatch(text)
    if not match:
        raise BadRequestError(
            f"invalid digest {text[:100]!r}: it must be sha256: and 64 hex digits"
        )
    return f"sha256:{match[1].lower()}"


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.strays = Strays(folder.parent)

    def path(self, digest: str) -> Path:
        return self._folder / parse_digest(digest).replace(":", "-")

    def has(self, digest: str) -> bool:
        return self.path(digest).is_file()

    def require_room(self, size: int, job: str) -> None:
        require_free_space(self._folder, size, job)

    @contextmanager
    def draft(self) -> Iterator[Draft]:
        with writing_in(self._folder), draft_in(self._folder) as draft:
            yield draft

    def remove_abandoned_drafts(self) -> None:
        remove_abandoned_drafts(self._folder)

    def publish(self, draft: Draft) -> None:
        if self.has(draft.digest):
            self.strays.postpone(draft.digest)
        else:
            self.strays.note(draft.digest)
        draft.publish(self.path(draft.digest))

    def add(self, data: bytes) -> str:
        with self.draft() as draft:
            draft.write(data)
            self.publish(draft)
            return draft.digest

    def adopt(self, source: Path, digest: str) -> None:
        """Moves in a file that is known to have this digest."""
        self.strays.note(digest)
        with writing_in(self._folder):
            self._folder.mkdir(exist_ok=True)
            try:
                source.replace(self.path(digest))
            except OSError as error:
                if error.errno != errno.EXDEV:  # the folder is a link to another disk
                    raise
                with source.open("rb") as file, self.draft() as draft:
                    shutil.copyfileobj(file, draft, 2**20)
                    self.publish(draft)
