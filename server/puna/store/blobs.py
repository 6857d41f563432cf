"""Files named by their SHA-256. One is either whole or not there."""

import errno
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from puna.disk.drafts import AtomicFile, atomic_file_in, remove_abandoned_files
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
    def atomic_file(self) -> Iterator[AtomicFile]:
        with writing_in(self._folder), atomic_file_in(self._folder) as atomic_file:
            yield atomic_file

    def remove_abandoned_files(self) -> None:
        remove_abandoned_files(self._folder)

    def publish(self, atomic_file: AtomicFile) -> None:
        if self.has(atomic_file.digest):
            self.strays.postpone(atomic_file.digest)
        else:
            self.strays.note(atomic_file.digest)
        atomic_file.publish(self.path(atomic_file.digest))

    def add(self, data: bytes) -> str:
        with self.atomic_file() as atomic_file:
            atomic_file.write(data)
            self.publish(atomic_file)
            return atomic_file.digest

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
                with source.open("rb") as file, self.atomic_file() as atomic_file:
                    shutil.copyfileobj(file, atomic_file, 2**20)
                    self.publish(atomic_file)
