"""Ollama's two trees of manifests, in which `<host>/<namespace>/<model>/<tag>` is found in any
letter case.

Ollama 0.24 reads only `manifests/`. Ollama 0.40 reads `manifests-v2/` first, where a name is a link
to a blob, and then `manifests/`. So both see a manifest that is in the old tree alone.
"""

import errno
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from puna.store.names import DEFAULT_HOST, ModelName
from puna.util.disk import atomic_file_in

log = logging.getLogger(__name__)

_DEPTH = 4
_PUT_ATTEMPTS = 5

_OLD, _NEW = "manifests", "manifests-v2"
_NEW_DEFAULT_HOST = "ollama.com"
_KNOWN_FOLDERS = (_OLD, _NEW, "blobs", "metadata")
_DIGEST = re.compile(rb'"digest"\s*:\s*"sha256[:-]')


class ManifestDir:
    """One tree. A broken link counts as a file: it is a name whose manifest cannot be read."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, parts: tuple[str, ...]) -> Path | None:
        """Matches in any letter case, but prefers the exact spelling."""

        def matches(folder: Path, parts: tuple[str, ...]) -> Iterator[Path]:
            for entry in sorted(_entries(folder), key=lambda entry: entry.name != parts[0]):
                if entry.name.lower() != parts[0].lower():
                    continue
                if parts[1:]:
                    yield from matches(folder / entry.name, parts[1:])
                elif _is_file(entry):
                    yield folder / entry.name

        return next(matches(self.root, parts), None)

    def files(self, *, strict: bool = False) -> Iterator[Path]:
        """A folder that cannot be listed is skipped, or with `strict` raises OSError."""
        return _files(self.root, _DEPTH, strict=strict)

    def put(self, path: Path, manifest: bytes) -> None:
        # Each of Ollama's deletes removes all empty folders, even those just made for this name.
        for tries_left in reversed(range(_PUT_ATTEMPTS)):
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
        link = self.root / ".puna-link"
        link.unlink(missing_ok=True)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(blob.resolve(), path.parent.resolve()))
            link.replace(path)
        except OSError:
            link.unlink(missing_ok=True)
            self.put(path, blob.read_bytes())


def remove_entry(path: Path) -> None:
    path.unlink(missing_ok=True)
    with suppress(OSError):  # This stops at the first folder that is not empty.
        for folder in path.parents[: _DEPTH - 1]:
            folder.rmdir()


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """Uses `os.scandir`, because pathlib would take most of the time of listing many models."""
    try:
        with os.scandir(folder) as entries:
            # No name starts with a dot; file managers leave such files behind.
            visible = [entry for entry in entries if not entry.name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError):
        if _is_broken_link(Path(folder)):  # It may point to an unplugged disk.
            raise
        return []
    return sorted(visible, key=lambda entry: entry.name)


def _is_file(entry: os.DirEntry[str]) -> bool:
    return (path := Path(entry.path)).is_file() or _is_broken_link(path)


def _is_broken_link(path: Path) -> bool:
    return path.is_symlink() and not path.exists()


def _files(folder: Path | str, depth: int, *, strict: bool) -> Iterator[Path]:
    try:
        for entry in _entries(folder):
            if depth > 1:
                yield from _files(entry.path, depth - 1, strict=strict)
            elif _is_file(entry):
                yield Path(entry.path)
            elif strict and _entries(entry.path):
                raise OSError(errno.EISDIR, "it is a folder in the place of a tag", entry.path)
    except OSError as error:
        if strict:
            raise
        log.warning("the models in %s cannot be listed (%s)", folder, error.strerror)


class ManifestDirs:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.old, self.new = ManifestDir(root / _OLD), ManifestDir(root / _NEW)

    @property
    def has_new(self) -> bool:
        return self.new.root.is_dir()

    def entries(self, name: ModelName) -> list[Path]:
        """Returns every file that has this name. The first is the one in effect."""
        found = [self.new.find(_in_new_tree(name).parts)]
        found += [self.old.find((host, *name.parts[1:])) for host in self._hosts(name)]
        # Ollama 0.24 prunes the blobs that links point to, and then the old tree is all there is.
        return sorted(filter(None, found), key=lambda path: not path.exists())

    def overriding_paths(self, path: Path) -> list[Path]:
        """Returns the paths at which a new file would override this one."""
        return [] if path.is_relative_to(self.new.root) else self.paths_for(self.name_of(path))[:1]

    def paths_for(self, name: ModelName) -> list[Path]:
        """Returns the path of exactly this spelling in the new tree, and then in the old."""
        new = self.new.root.joinpath(*_in_new_tree(name).parts)
        return [new, self.old.root.joinpath(*name.parts)]

    def name_of(self, path: Path) -> ModelName:
        name = ModelName(*path.parts[-4:])
        if path.is_relative_to(self.new.root):
            return _canonical_host(replace(name, host=re.sub("%3[aA]", ":", name.host)))
        return (
            _canonical_host(name)
            if name.host.lower() == _NEW_DEFAULT_HOST and self.has_new
            else name
        )

    def names(self) -> dict[ModelName, Path]:
        """Maps each name to the file in effect. Invalid names, such as backups, are left out."""
        old = {self.name_of(path): path for path in self.old.files()}
        new = {self.name_of(path): path for path in self.new.files()}
        live = {name.folded for name, path in new.items() if path.exists()}
        names = {name: path for name, path in old.items() if name.folded not in live}
        taken = {name.folded for name in names}
        names |= {name: path for name, path in new.items() if name.folded not in taken}
        return {name: path for name, path in names.items() if name.is_valid}

    def spelling_of(self, name: ModelName) -> ModelName:
        """Spells each part as the stored names do, or else Ollama could not find the model."""
        if entries := self.entries(name):
            path = entries[0]
            in_old_tree = path.is_relative_to(self.old.root)
            return ModelName(*path.parts[-4:]) if in_old_tree else self.name_of(path)
        stored = [other.parts for other in self.names()]
        parts = (
            next((other[index] for other in stored if other[index].lower() == part.lower()), part)
            for index, part in enumerate(name.parts)
        )
        return ModelName(*parts)

    def every_file(self) -> Iterator[Path]:
        """Yields the manifests of both trees. Raises OSError if the store may have others."""
        for folder in self._root.iterdir():
            if folder.name not in _KNOWN_FOLDERS and _is_tree(folder):
                raise OSError(0, "it is a tree of manifests that Puna does not know", str(folder))
        # Ollama moves a name from the old tree to the new, so this order cannot miss one.
        yield from self.old.files(strict=True)
        yield from self.new.files(strict=True)

    def _hosts(self, name: ModelName) -> list[str]:
        """To Ollama 0.40 the default host has two spellings. To 0.24 they are two hosts."""
        if _canonical_host(name).host.lower() != DEFAULT_HOST or not self.has_new:
            return [name.host]
        return [DEFAULT_HOST, _NEW_DEFAULT_HOST]


def _canonical_host(name: ModelName) -> ModelName:
    return replace(name, host=DEFAULT_HOST) if name.host.lower() == _NEW_DEFAULT_HOST else name


def _in_new_tree(name: ModelName) -> ModelName:
    is_default = name.host.lower() in (DEFAULT_HOST, _NEW_DEFAULT_HOST)
    return replace(name, host=_NEW_DEFAULT_HOST if is_default else name.host.replace(":", "%3A"))


def _is_tree(folder: Path) -> bool:
    """Judges by the name or the contents, because people keep other folders in the store too."""
    if folder.name.startswith(".") or not folder.is_dir():
        return False
    return "manifest" in folder.name.lower() or any(map(_names_blobs, folder.glob("*/*/*/*")))


def _names_blobs(path: Path) -> bool:
    if not (os.access(path, os.R_OK) and path.is_file()):
        return False
    with path.open("rb") as file:
        return bool(_DIGEST.search(file.read(4096)))
