"""Safe use of a disk that may fill up, from a process that may be killed: free space, digests, and
files that get their name only when they are complete.
"""

import errno
import fcntl
import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from puna.errors import ModelFileError, PunaError

_ESCAPE = re.compile(r"^(?:[A-Za-z]:)?/|(?:^|/)\.\.(?:/|$)|\x00")
_PARTIAL_NAME = "puna-{}-partial"


def require_free_space(folder: Path, needed_bytes: int, job: str, *, remedy: str = "") -> None:
    """The folder need not exist yet."""
    free_bytes = shutil.disk_usage(_nearest_existing(folder)).free
    if free_bytes < needed_bytes:
        raise PunaError(
            f"not enough disk space: {job} needs {needed_bytes / 1e6:,.0f} MB in {folder}, "
            f"and {free_bytes / 1e6:,.0f} MB are free{remedy and f'; {remedy}'}"
        )


def share_a_disk(first: Path, second: Path) -> bool:
    return _nearest_existing(first).stat().st_dev == _nearest_existing(second).stat().st_dev


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Names the folder in errors, because the system's does not say which disk is full."""
    try:
        yield
    except OSError as error:
        raise PunaError(f"cannot write in {folder}: {error.strerror or error}") from error


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def short_digest(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


def relative_path(name: str) -> PurePosixPath:
    text = name.replace("\\", "/")
    if _ESCAPE.search(text):
        raise ModelFileError(f"{name[:200]!r} is not a path inside the model's folder")
    return PurePosixPath(text)


class AtomicFile:
    """A temporary file that is hashed as it is written, and is given its name by `publish`."""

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
        move_file(self._path, destination)
        _sync_folder(destination.parent)


def move_file(source: Path, destination: Path) -> None:
    """Unlike `shutil.move`, this never shows a half-copied file, even across disks."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(destination)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with source.open("rb") as file, atomic_file_in(destination.parent) as copy:
            shutil.copyfileobj(file, copy, 2**20)
            copy.publish(destination)


@contextmanager
def atomic_file_in(folder: Path) -> Iterator[AtomicFile]:
    folder.mkdir(parents=True, exist_ok=True)
    with locked_file(folder, _PARTIAL_NAME) as (path, file):
        yield AtomicFile(path, file)


@contextmanager
def locked_file(folder: Path, name: str, mode: int = 0o666) -> Iterator[tuple[Path, BinaryIO]]:
    """Creates a file that is deleted unless it is renamed. `name` has a `{}` for a random part.

    The file is locked while it is open, so an unlocked one was left by a writer that died.
    """
    while True:
        path = folder / name.format(uuid.uuid4().hex)
        try:
            with open(path, "xb", opener=partial(os.open, mode=mode)) as file:
                with suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # It may have been swept just before it was locked.
                    yield path, file
                    return
        finally:
            path.unlink(missing_ok=True)


def remove_if_abandoned(path: Path) -> None:
    with suppress(OSError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


def remove_abandoned_files(folder: Path) -> None:
    for path in folder.glob(_PARTIAL_NAME.format("*")):
        remove_if_abandoned(path)


def _sync_folder(folder: Path) -> None:
    """Keeps renames in order, so that a power cut cannot leave a manifest without its blobs."""
    with suppress(OSError):  # Not every file system can sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
