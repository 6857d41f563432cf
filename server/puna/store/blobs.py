"""Blobs, which are files named by their SHA-256, and the two things that protect a blob that no
manifest names yet: a claim in memory, and a stray's expiry time on disk.
"""

import os
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from puna.errors import BadRequestError
from puna.util.disk import AtomicFile, atomic_file_in, move_file, require_free_space, writing_in

_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_STRAY_PREFIX = ".puna-stray-v1-"
_GRACE_SECONDS = 24 * 3600  # This leaves time to upload the rest of a large checkpoint.
_CLAIM_SECONDS = 1800


def parse_digest(text: str) -> str:
    match = _DIGEST.fullmatch(text)
    if not match:
        raise BadRequestError(
            f"invalid digest {text[:100]!r}: it must be sha256: and 64 hex digits"
        )
    return f"sha256:{match[1].lower()}"


class Blobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.strays = Strays(folder.parent)

    def path(self, digest: str) -> Path:
        return self.folder / parse_digest(digest).replace(":", "-")

    def has(self, digest: str) -> bool:
        return self.path(digest).is_file()

    def require_room(self, size: int, job: str) -> None:
        require_free_space(self.folder, size, job)

    @contextmanager
    def atomic_file(self) -> Iterator[AtomicFile]:
        with writing_in(self.folder), atomic_file_in(self.folder) as atomic_file:
            yield atomic_file

    def publish(self, atomic_file: AtomicFile) -> None:
        if self.has(atomic_file.digest):
            self.strays.postpone(atomic_file.digest)
        else:
            self.strays.record(atomic_file.digest)
        atomic_file.publish(self.path(atomic_file.digest))

    def add(self, data: bytes) -> str:
        with self.atomic_file() as atomic_file:
            atomic_file.write(data)
            self.publish(atomic_file)
            return atomic_file.digest

    def adopt(self, source: Path, digest: str) -> None:
        """Moves in a file that is known to have this digest."""
        self.strays.record(digest)
        with writing_in(self.folder):
            move_file(source, self.path(digest))


class Strays:
    """The blobs that Puna wrote and that no model may need, each with an expiry time.

    The record is an empty file whose modification time is the expiry, so it survives a kill. Other
    programs' blobs have no record, and never expire. A lost record only wastes disk, so errors are
    ignored.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def record(self, digest: str, seconds: float = _GRACE_SECONDS) -> None:
        with suppress(OSError):
            self._path(digest).touch()
        self.postpone(digest, seconds)

    def postpone(self, digest: str, seconds: float = _GRACE_SECONDS) -> None:
        """Does nothing if the blob is not a stray."""
        with suppress(OSError):
            os.utime(self._path(digest), (time.time(), time.time() + seconds))

    def has(self, digest: str) -> bool:
        return self._path(digest).exists()

    def forget(self, digests: Iterable[str]) -> None:
        for digest in digests:
            with suppress(OSError):
                self._path(digest).unlink()

    def expired(self) -> set[str]:
        digests = set()
        for path in self._folder.glob(_STRAY_PREFIX + "[0-9a-f]" * 64):
            with suppress(OSError):
                if path.stat().st_mtime <= time.time():
                    digests.add(f"sha256:{path.name.removeprefix(_STRAY_PREFIX)}")
        return digests

    def _path(self, digest: str) -> Path:
        return self._folder / f"{_STRAY_PREFIX}{digest.removeprefix('sha256:')}"


class Claims:
    """Each upload adds a claim on its blob, and each manifest that names the blob releases one."""

    def __init__(self) -> None:
        self._deadlines: dict[str, list[float]] = {}
        self._lock = threading.Lock()

    def add(self, digest: str) -> None:
        with self._lock:
            self._deadlines.setdefault(digest, []).append(time.monotonic() + _CLAIM_SECONDS)

    def release(self, digests: Iterable[str]) -> None:
        with self._lock:
            for digest in digests:
                del self._deadlines.get(digest, [])[:1]

    def seconds_left(self) -> dict[str, float]:
        """Returns how much longer each blob is claimed, and forgets the claims that expired."""
        with self._lock:
            now = time.monotonic()
            self._deadlines = {
                digest: left
                for digest, deadlines in self._deadlines.items()
                if (left := [deadline for deadline in deadlines if deadline > now])
            }
            return {digest: max(left) - now for digest, left in self._deadlines.items()}
