"""The two trees of names, as one.

Ollama 0.24 reads only `manifests/`. Ollama 0.40 reads `manifests-v2/` first, where a name is a link
to a blob, and then `manifests/`. So both see a manifest that is in the old tree alone.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from puna.store.names import DEFAULT_HOST, ModelName
from puna.store.shelf import ManifestDir

_OLD, _NEW = "manifests", "manifests-v2"
_NEW_DEFAULT_HOST = "ollama.com"
_KNOWN_FOLDERS = (_OLD, _NEW, "blobs", "metadata")
_DIGEST = re.compile(rb'"digest"\s*:\s*"sha256[:-]')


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
