"""Blobs of Puna's own making that no model may have, each with the time when it is to go.

The record is an empty file whose modification time is that time, so it outlasts a kill. Blobs that
another program left have none, and are never taken for rubbish.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_PREFIX = ".puna-stray-v1-"
_GRACE_SECONDS = 24 * 3600  # in which the rest of a large checkpoint can be uploaded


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
