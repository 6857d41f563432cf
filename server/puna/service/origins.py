"""Where a model was found, so that its removal can be told from a disk that is not there."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from puna.config import Settings
from puna.service.catalog import Model
from puna.snapshots.blocks import digest
from puna.store.models import Store
from puna.store.names import ModelName


@dataclass(frozen=True, slots=True)
class KnownFolder:
    path: str
    device: int
    inode: int

    @classmethod
    def of(cls, path: Path) -> Self:
        stat = path.stat()
        return cls(str(path), stat.st_dev, stat.st_ino)

    def is_mounted(self) -> bool:
        """A bare mount point is an empty folder too, but it is another folder.

        Some file systems change their device numbers at each mount, and others their inodes.
        """
        now, has_entries = self.of(Path(self.path)), any(Path(self.path).iterdir())
        return now.inode == self.inode or (has_entries and now.device == self.device)


@dataclass(frozen=True, slots=True)
class ModelOrigin:
    name: str
    weights: str  # their identity
    file: str  # of the weights
    blobs: KnownFolder | None  # of the store, if a manifest gives the name
    folders: tuple[
        KnownFolder, ...
    ]  # from the file up to its root in PUNA_MODEL_DIRS, if it is in one

    @classmethod
    def of(cls, model: Model, settings: Settings) -> Self:
        """Blocks on the disk, and raises OSError."""
        in_place = model.recipe.in_place
        blobs = None if model.stored.path == in_place else KnownFolder.of(settings.models / "blobs")
        above = in_place.parents if in_place else ()
        folders = tuple(KnownFolder.of(each) for each in above if _is_served(each, settings))
        return cls(model.name, model.weights.identity, str(model.header.path), blobs, folders)

    @property
    def id(self) -> str:
        return digest(ascii((folded_name(self.name), self.weights)).encode())

    def is_in_sight(self, settings: Settings) -> bool:
        """Whether the places that had the model are mounted and in use. Blocks on the disk."""
        try:
            return self._is_store_in_sight(settings) and self._is_folder_in_sight(settings)
        except OSError:
            return False

    def _is_store_in_sight(self, settings: Settings) -> bool:
        if not self.blobs:
            return True
        is_same_store = Path(self.blobs.path).samefile(settings.models / "blobs")
        return is_same_store and self.blobs.is_mounted() and _has_manifests(settings)

    def _is_folder_in_sight(self, settings: Settings) -> bool:
        if not self.folders:
            return True
        file = Path(self.file)
        if file.is_symlink():
            file.stat()  # It may lead to a disk that is not mounted.
        nearest = next((each for each in self.folders if os.path.lexists(each.path)), None)
        return nearest is not None and _is_served(file, settings) and nearest.is_mounted()


def folded_name(name: str) -> ModelName:
    return ModelName.parse(name).folded


def is_all_in_sight(settings: Settings, store: Store) -> bool:
    """For a model of unknown origin: whether no place where it may be seems unmounted. Blocks."""
    try:
        has_files = _has_manifests(settings) and all(map(os.listdir, settings.model_dirs))
        return has_files and store.is_whole()
    except OSError:
        return False


def _is_served(path: Path, settings: Settings) -> bool:
    return any(map(path.is_relative_to, settings.model_dirs))


def _has_manifests(settings: Settings) -> bool:
    """Deleting the last model leaves the folder."""
    return any(settings.models.glob("manifests*"))
