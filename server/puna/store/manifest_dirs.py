"""Where manifests lie: `<host>/<namespace>/<model>/<tag>`, found in any letter case, in either of
Ollama's two trees.

Ollama 0.24 reads only `manifests/`. Ollama 0.40 reads `manifests-v2/` first, where a name is a link
to a blob, and then `manifests/`. So both see a manifest that is in the old tree alone.
"""

import contextlib
import errno
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from puna.store.names import DEFAULT_HOST, ModelName
from puna.util.disk import atomic_file_in, remove_abandoned_files

log = logging.getLogger(__name__)

_DEPTH = 4
_TRIES = 5

_OLD, _NEW = "manifests", "manifests-v2"
_NEW_DEFAULT_HOST = "ollama.com"
_KNOWN_FOLDERS = (_OLD, _NEW, "blobs", "metadata")
_DIGEST = re.compile(rb'"digest"\s*:\s*"sha256[:-]')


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


class ManifestDirs:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.old, self.new = ManifestDir(root / _OLD), ManifestDir(root / _NEW)

    @property
    def has_new(self) -> bool:
        return self.new.root.is_dir()

    def entries(self, name: ModelName) -> list[Path]:
        """Every file of this name. The one that wins is first."""
        found = [self.new.find(_in_new_tree(name).parts)]
        found += [self.old.find((host, *name.parts[1:])) for host in self._hosts(name)]
        # Ollama 0.24 prunes the blobs that links point to, and then the old tree is all there is.
        return sorted(filter(None, found), key=lambda path: not path.exists())

    def find(self, name: ModelName) -> Path | None:
        return next(iter(self.entries(name)), None)

    def rivals(self, path: Path) -> list[Path]:
        """Where a file would win over this one."""
        return [] if path.is_relative_to(self.new.root) else self.places(self.name_of(path))[:1]

    def places(self, name: ModelName) -> list[Path]:
        """Where each tree would have exactly this spelling. The new tree is first."""
        new = self.new.root.joinpath(*_in_new_tree(name).parts)
        return [new, self.old.root.joinpath(*name.parts)]

    def name_of(self, path: Path) -> ModelName:
        name = ModelName(*path.parts[-4:])
        if path.is_relative_to(self.new.root):
            return _one_host(replace(name, host=re.sub("%3[aA]", ":", name.host)))
        return _one_host(name) if name.host.lower() == _NEW_DEFAULT_HOST and self.has_new else name

    def names(self) -> dict[ModelName, Path]:
        """With the file that wins. Less files that no name leads to, such as editors' backups."""
        old = {self.name_of(path): path for path in self.old.files()}
        new = {self.name_of(path): path for path in self.new.files()}
        live = {name.folded for name, path in new.items() if path.exists()}
        names = {name: path for name, path in old.items() if name.folded not in live}
        taken = {name.folded for name in names}
        names |= {name: path for name, path in new.items() if name.folded not in taken}
        return {name: path for name, path in names.items() if name.is_valid}

    def spelling_of(self, name: ModelName) -> ModelName:
        """Each part is spelt as any stored name spells it: Ollama cannot find a model otherwise."""
        if path := self.find(name):
            in_old_tree = path.is_relative_to(self.old.root)
            return ModelName(*path.parts[-4:]) if in_old_tree else self.name_of(path)
        stored = [other.parts for other in self.names()]
        parts = (
            next((other[index] for other in stored if other[index].lower() == part.lower()), part)
            for index, part in enumerate(name.parts)
        )
        return ModelName(*parts)

    def every_file(self) -> Iterator[Path]:
        """Raises OSError if that may not be all of the store's manifests."""
        for folder in self._root.iterdir():
            if folder.name not in _KNOWN_FOLDERS and _is_tree(folder):
                raise OSError(0, "it is a tree of manifests that Puna does not know", str(folder))
        # Ollama moves a name from the old tree to the new, so this order cannot miss one.
        yield from self.old.every_file()
        yield from self.new.every_file()

    def _hosts(self, name: ModelName) -> list[str]:
        """To Ollama 0.40 the default host has two spellings. To 0.24 they are two hosts."""
        if _one_host(name).host.lower() != DEFAULT_HOST or not self.has_new:
            return [name.host]
        return [DEFAULT_HOST, _NEW_DEFAULT_HOST]


def _one_host(name: ModelName) -> ModelName:
    return replace(name, host=DEFAULT_HOST) if name.host.lower() == _NEW_DEFAULT_HOST else name


def _in_new_tree(name: ModelName) -> ModelName:
    is_default = name.host.lower() in (DEFAULT_HOST, _NEW_DEFAULT_HOST)
    return replace(name, host=_NEW_DEFAULT_HOST if is_default else name.host.replace(":", "%3A"))


def _is_tree(folder: Path) -> bool:
    """By its name, or by what it holds: people keep other things beside their models too."""
    if folder.name.startswith(".") or not folder.is_dir():
        return False
    return "manifest" in folder.name.lower() or any(map(_names_blobs, folder.glob("*/*/*/*")))


def _names_blobs(path: Path) -> bool:
    if not (os.access(path, os.R_OK) and path.is_file()):
        return False
    with path.open("rb") as file:
        return bool(_DIGEST.search(file.read(4096)))
