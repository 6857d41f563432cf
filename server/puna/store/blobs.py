"""Files named by their SHA-256, and what keeps one that no manifest names: a claim, or a stray's
record with the time when it is to go.
"""

import errno
import os
import re
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from puna.errors import BadRequestError
from puna.util.disk import (
    AtomicFile,
    atomic_file_in,
    remove_abandoned_files,
    require_free_space,
    writing_in,
)

_PREFIX = ".puna-stray-v1-"
_GRACE_SECONDS = 24 * 3600  # in which the rest of a large checkpoint can be uploaded

_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")

_CLAIM_SECONDS = 1800


# Blobs of Puna's own making that no model may have, each with the time when it is to go. The record
# is an empty file whose modification time is that time, so it outlasts a kill. Blobs that another
# program left have none, and are never taken for rubbish.
class Strays:
    """A record that cannot be written costs only disk, so nothing here fails."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def note(self, digest: str, seconds: float = _GRACE_SECONDS) -> None:
        with suppress(OSError):
            self._path(digest).touch()
        self.postpone(digest, seconds)

    def postpone(self, digest: str, seconds: float = _GRACE_SECONDS) -> None:
        """Only if it is a stray."""
        with suppress(OSError):
            os.utime(self._path(digest), (time.time(), time.time() + seconds))

    def has(self, digest: str) -> bool:
        return self._path(digest).exists()

    def forget(self, digests: Iterable[str]) -> None:
        for digest in digests:
            with suppress(OSError):
                self._path(digest).unlink()

    def overdue(self) -> set[str]:
        digests = set()
        for path in self._folder.glob(_PREFIX + "[0-9a-f]" * 64):
            with suppress(OSError):
                if path.stat().st_mtime <= time.time():
                    digests.add(f"sha256:{path.name.removeprefix(_PREFIX)}")
        return digests

    def _path(self, digest: str) -> Path:
        return self._folder / f"{_PREFIX}{digest.removeprefix('sha256:')}"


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


class Claims:
    """Each upload is one claim, and each manifest that names the blob settles one."""

    def __init__(self) -> None:
        self._deadlines: dict[str, list[float]] = {}
        self._lock = threading.Lock()

    def add(self, digest: str) -> None:
        with self._lock:
            self._deadlines.setdefault(digest, []).append(time.monotonic() + _CLAIM_SECONDS)

    def settle(self, digests: Iterable[str]) -> None:
        with self._lock:
            for digest in digests:
                del self._deadlines.get(digest, [])[:1]

    def standing(self) -> dict[str, float]:
        """The seconds for which each blob is still claimed."""
        with self._lock:
            now = time.monotonic()
            self._deadlines = {
                digest: left
                for digest, deadlines in self._deadlines.items()
                if (left := [deadline for deadline in deadlines if deadline > now])
            }
            return {digest: max(left) - now for digest, left in self._deadlines.items()}
