"""Files that get their name only when they are complete."""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

_PARTIAL_NAME = "puna-{}-partial"


class AtomicFile:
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
        try:
            self._path.replace(destination)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            with self._path.open("rb") as file, atomic_file_in(destination.parent) as nearby:
                shutil.copyfileobj(file, nearby, 2**20)
                nearby.publish(destination)
        _sync_folder(destination.parent)


@contextmanager
def atomic_file_in(folder: Path) -> Iterator[AtomicFile]:
    folder.mkdir(parents=True, exist_ok=True)
    with locked_file(folder, _PARTIAL_NAME) as (path, file):
        yield AtomicFile(path, file)


@contextmanager
def locked_file(folder: Path, name: str, mode: int = 0o666) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file, which goes unless it is renamed. `name` has a `{}` for a random part.

    It is locked while it is open, so one that is not has lost its writer.
    """
    while True:
        path = folder / name.format(uuid.uuid4().hex)
        try:
            with open(path, "xb", opener=partial(os.open, mode=mode)) as file:
                with contextlib.suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # else it was swept in the instant before the lock
                    yield path, file
                    return
        finally:
            path.unlink(missing_ok=True)


def remove_if_abandoned(path: Path) -> None:
    with contextlib.suppress(OSError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


def remove_abandoned_files(folder: Path) -> None:
    for path in folder.glob(_PARTIAL_NAME.format("*")):
        remove_if_abandoned(path)


def _sync_folder(folder: Path) -> None:
    """So that after a power cut no manifest is there without the blobs that came before it."""
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
