"""One tree of manifests: `<host>/<namespace>/<model>/<tag>`, found in any letter case."""

import contextlib
import errno
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from puna.disk.drafts import atomic_file_in, remove_abandoned_files

log = logging.getLogger(__name__)

_DEPTH = 4
_TRIES = 5


class ManifestDir:
    """A link that leads nowhere counts as a file: it is a name whose manifest cannot be read."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, parts: tuple[str, ...]) -> Path | None:
        """The exact spelling wins."""

        def matches(folder: Path, parts: tuple[str, ...]) -> Iterator[Path]:
            for entry in sorted(_entries(folder), key=lambda entry: entry.name != parts[0]):
                if entry.name.lower() != parts[0].lower():
                    continue
                if parts[1:]:
                    yield from matches(folder / entry.name, parts[1:])
                elif _is_file(entry):
                    yield folder / entry.name

        return next(matches(self.root, parts), None)

    def files(self) -> Iterator[Path]:
        """Less what cannot be listed."""
        return _files(self.root, _DEPTH, skips_faults=True)

    def every_file(self) -> Iterator[Path]:
        """Raises OSError if a folder cannot be listed, or lies deeper than a name goes."""
        return _files(self.root, _DEPTH, skips_faults=False)

    def put(self, path: Path, manifest: bytes) -> None:
        # Each of Ollama's deletes removes all empty folders, even those just made for this name.
        for tries_left in reversed(range(_TRIES)):
            try:
                with atomic_file_in(self.root) as atomic_file:
                    atomic_file.write(manifest)
                    atomic_file.publish(path)
                    return
            except FileNotFoundError:
                if not tries_left:
                    raise

    def link(self, path: Path, blob: Path) -> None:
        """As Ollama does, this makes a copy where the file system has no links."""
        atomic_file = self.root / ".puna-link"
        atomic_file.unlink(missing_ok=True)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            atomic_file.symlink_to(os.path.relpath(blob.resolve(), path.parent.resolve()))
            atomic_file.replace(path)
        except OSError:
            atomic_file.unlink(missing_ok=True)
            self.put(path, blob.read_bytes())

    def remove_abandoned_files(self) -> None:
        remove_abandoned_files(self.root)


def remove_entry(path: Path) -> None:
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # stops at the first folder that is not empty
        for folder in path.parents[: _DEPTH - 1]:
            folder.rmdir()


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """Not pathlib's, which would take most of the time of a list of many models."""
    try:
        with os.scandir(folder) as entries:
            # No name starts with a dot; file managers leave such files behind.
            visible = [entry for entry in entries if not entry.name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError):
        if _leads_nowhere(Path(folder)):  # as to a disk that is unplugged
            raise
        return []
    return sorted(visible, key=lambda entry: entry.name)


def _is_file(entry: os.DirEntry[str]) -> bool:
    return (path := Path(entry.path)).is_file() or _leads_nowhere(path)


def _leads_nowhere(path: Path) -> bool:
    return path.is_symlink() and not path.exists()


def _files(folder: Path | str, depth: int, *, skips_faults: bool) -> Iterator[Path]:
    try:
        for entry in _entries(folder):
            if depth > 1:
                yield from _files(entry.path, depth - 1, skips_faults=skips_faults)
            elif _is_file(entry):
                yield Path(entry.path)
            elif not skips_faults and _entries(entry.path):
                raise OSError(errno.EISDIR, "it is a folder in the place of a tag", entry.path)
    except OSError as error:
        if not skips_faults:
            raise
        log.warning("the models in %s cannot be listed (%s)", folder, error.strerror)
