"""The records on disk about saved prompts: users' pinned texts, and where each model was found."""

import asyncio
import json
import logging
import os
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from pydantic import TypeAdapter

from puna.catalog.model import Model
from puna.config import Settings
from puna.errors import PunaError
from puna.service.nodes import Nodes
from puna.service.prompt_cache.warm import Role
from puna.snapshots.blocks import digest
from puna.snapshots.disk_store import DiskStore
from puna.store.names import ModelName
from puna.store.store import Store
from puna.util.disk import atomic_file_in, remove_abandoned_files

log = logging.getLogger(__name__)


class Identified(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def id(self) -> str: ...


Record = TypeVar("Record", bound=Identified)


class Records(Generic[Record]):
    """A folder with one JSON file for each record. Every method blocks on the disk."""

    def __init__(self, folder: Path, kind: type[Record]) -> None:
        self._folder = folder
        self._kind = kind

    def read(self) -> dict[str, Record]:
        """A file that cannot be read is skipped and left as it is."""
        remove_abandoned_files(self._folder)
        records = {}
        for path in self._folder.glob("*.json"):
            try:
                record = TypeAdapter(self._kind).validate_python(json.loads(path.read_bytes()))
                records[record.id] = record
            except (OSError, ValueError, PunaError) as error:
                # The message of a ValueError could quote a user's text.
                cause = error.strerror if isinstance(error, OSError) else "it is damaged"
                log.warning("%s cannot be read, and is passed over: %s", path, cause)
        return records

    def write(self, record: Record) -> None:
        for level in (self._folder.parent, self._folder):
            level.mkdir(0o700, parents=True, exist_ok=True)
        path = self._folder / f"{record.id}.json"
        with atomic_file_in(self._folder) as atomic_file:
            atomic_file.write(json.dumps(asdict(record)).encode())
            atomic_file.publish(path)
        path.chmod(0o600)

    def remove(self, record: Record) -> None:
        if (path := self._folder / f"{record.id}.json").exists():
            path.unlink(missing_ok=True)

    def clear(self) -> None:
        for path in self._folder.glob("*.json"):
            path.unlink(missing_ok=True)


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
        """Tell this folder from the bare mount point that has its path when a disk is unmounted.

        Some file systems change their device numbers at each mount, and others their inodes.
        """
        now, has_entries = self.of(Path(self.path)), any(Path(self.path).iterdir())
        return now.inode == self.inode or (has_entries and now.device == self.device)


@dataclass(frozen=True, slots=True)
class ModelOrigin:
    """Where a model was found. This tells a deleted model from one on an unmounted disk."""

    name: str
    weights: str  # This is `Weights.identity`.
    file: str  # This is the path of the weights.
    blobs: KnownFolder | None  # This is the store's folder, if the name comes from a manifest.
    folders: tuple[KnownFolder, ...]  # These lead from the file up to any root in PUNA_MODEL_DIRS.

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

    def is_reachable(self, settings: Settings) -> bool:
        """Whether the places that had the model are mounted and in use. Blocks on the disk."""
        try:
            return self._is_store_reachable(settings) and self._is_folder_reachable(settings)
        except OSError:
            return False

    def _is_store_reachable(self, settings: Settings) -> bool:
        if not self.blobs:
            return True
        is_same_store = Path(self.blobs.path).samefile(settings.models / "blobs")
        return is_same_store and self.blobs.is_mounted() and _has_manifests(settings)

    def _is_folder_reachable(self, settings: Settings) -> bool:
        if not self.folders:
            return True
        file = Path(self.file)
        if file.is_symlink():
            file.stat()  # It may lead to a disk that is not mounted.
        nearest = next((each for each in self.folders if os.path.lexists(each.path)), None)
        return nearest is not None and _is_served(file, settings) and nearest.is_mounted()


def folded_name(name: str) -> ModelName:
    return ModelName.parse(name).folded


def is_all_mounted(settings: Settings, store: Store) -> bool:
    """Whether every place where a model of unknown origin may be seems mounted. Blocks."""
    try:
        has_files = _has_manifests(settings) and all(map(os.listdir, settings.model_dirs))
        return has_files and store.is_whole()
    except OSError:
        return False


def _is_served(path: Path, settings: Settings) -> bool:
    return any(map(path.is_relative_to, settings.model_dirs))


def _has_manifests(settings: Settings) -> bool:
    """A mounted store has this folder even after its last model has been deleted."""
    return any(settings.models.glob("manifests*"))


@dataclass(frozen=True, slots=True)
class Pin:
    origin: ModelOrigin
    role: Role
    text: str
    pinned_at: float
    tokens: int
    labels: tuple[str, ...] = ()  # Its markers on disk had these when it was last computed.
    conditions: str = ""  # It was last computed under these, and is stale if they change.
    is_inherited: bool = False  # It was copied from a v1 pin that several names shared.

    @property
    def id(self) -> str:
        return digest(ascii((folded_name(self.origin.name).parts, self.role, self.text)).encode())


class Pins:
    """The records are in the front's PUNA_HOME, and the snapshots in that of each node."""

    def __init__(self, home: Path, nodes: Nodes) -> None:
        self.by_id: dict[str, Pin] = {}
        self._records = Records(home / "pins" / "v1", Pin)
        self._nodes = nodes
        self._lock = asyncio.Lock()

    async def load(self) -> None:
        async with self._lock:
            self.by_id = await asyncio.to_thread(self._records.read)

    async def add(self, pin: Pin) -> None:
        async with self._lock:
            await self._write(pin)

    async def update(self, pin_id: str, change: Callable[[Pin], Pin]) -> bool:
        """Return False if the pin has been removed."""
        async with self._lock:
            if (pin := self.by_id.get(pin_id)) and (changed := change(pin)) != pin:
                await self._write(changed)
            return pin is not None

    async def remove(self, is_unwanted: Callable[[Pin], bool]) -> None:
        async with self._lock:
            for pin_id, pin in list(self.by_id.items()):
                if is_unwanted(pin):
                    await _on_disk("removed", partial(self._records.remove, pin))
                    del self.by_id[pin_id]
                    await self.release(pin.labels)

    async def clear(self) -> None:
        """Remove all records, even damaged ones. The caller must remove the snapshots."""
        async with self._lock:
            await _on_disk("removed", self._records.clear)
            self.by_id = {}

    async def release(self, labels: Collection[str]) -> None:
        """Unpin the snapshots with these labels, unless another pin still needs them."""
        if unused := set(labels).difference(*(pin.labels for pin in self.by_id.values())):
            await self._nodes.at_each_home(partial(_unpin, unused))

    async def _write(self, pin: Pin) -> None:
        pin_id = pin.id
        earlier = self.by_id.get(pin_id)
        await _on_disk("saved", partial(self._records.write, pin))
        self.by_id[pin_id] = pin
        await self.release(earlier.labels if earlier else ())


async def _on_disk(verb: str, work: Callable[[], None]) -> None:
    try:
        await asyncio.to_thread(work)
    except OSError as error:
        raise PunaError(f"a pin could not be {verb}: {error}") from None


def _unpin(labels: Collection[str], home: Path) -> None:
    DiskStore(home, log.warning).unpin(labels)
