"""The cache on disk, which the workers of all models share.

The files are the only record, so there is no index to go stale: a file's time is its last use, and
an empty `<block>.<label>.pin` beside it keeps it for the pins that have that label. Any of them may
vanish at any moment.
"""

import errno
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from puna.errors import PunaError
from puna.snapshots.blocks import (
    LOW_WATER,
    Block,
    BlockData,
    DamagedError,
    digest,
    eviction_order,
    expired,
    read_block,
    read_contents,
    write_block,
)
from puna.util.disk import locked_file, remove_if_abandoned

# This label keeps nothing. It marks a second spelling of a warmed text, which is listed only once.
VARIANT = "variant"

_FORMAT = "v2"
_BLOCK, _PIN, _PARTIAL = ".kv", ".pin", ".tmp"
_LEFT_FREE_BYTES = 2**30  # This much of the disk stays free, or a fiftieth of a small one.
_FRESH_SECONDS = 1


@dataclass(slots=True)
class StoredBlock:
    path: Path
    block: Block
    used_at: float
    labels: frozenset[str] = frozenset()

    @property
    def is_pinned(self) -> bool:
        return bool(self.labels - {VARIANT})


class DiskStore:
    """Only `read` may be called from several threads."""

    def __init__(self, home: Path, report: Callable[[str], None]) -> None:
        self._root = home / "cache" / _FORMAT
        self._report = report
        self._entries: dict[Path, StoredBlock] = {}
        self._fresh_until = 0.0
        # These date from the last scan, or our own last change.
        self._folder_times: dict[Path, int] = {}

    def folder(self, weights: str, key: str) -> Path:
        return self._root / f"{weights_prefix(weights)}{key}"

    def prefixes(self) -> set[str]:
        """The `weights_prefix` of each set of weights that has files here."""
        return {path.parent.name.partition("-")[0] + "-" for path in _files(self._root)}

    def scan(self) -> list[StoredBlock]:
        """Every block of every model. Removes what is damaged, or was left half written."""
        started = time.monotonic()
        self._folder_times = _folder_times(self._root)
        paths = set(_files(self._root))
        labels = _labels(paths)
        known, self._entries = self._entries, {}
        for path in paths:
            with suppress(OSError):
                if path.suffix == _BLOCK and (entry := known.get(path) or self._examine(path)):
                    entry.used_at = path.stat().st_mtime
                    entry.labels = frozenset(labels.get(path, ()))
                    self._entries[path] = entry
                elif path.suffix == _PARTIAL:
                    remove_if_abandoned(path)
                elif path.suffix == _PIN and not _block_of(path).exists():
                    path.unlink()
        now = time.monotonic()
        self._fresh_until = now + max(_FRESH_SECONDS, 20 * (now - started))
        return list(self._entries.values())

    def read(self, folder: Path, name: str) -> BlockData | None:
        path = folder / f"{name}{_BLOCK}"
        try:
            with path.open("rb") as file:
                return read_contents(file, name)
        except DamagedError as error:
            self._discard(path, error)
        except FileNotFoundError:
            pass
        except OSError as error:
            self._report(f"a saved prompt cannot be read, so it is computed again: {error}")
        return None

    def write(self, folder: Path, block: Block, data: BlockData) -> None:
        for level in (self._root.parent, self._root, folder):
            level.mkdir(0o700, parents=True, exist_ok=True)
        disk = shutil.disk_usage(folder)
        if disk.free - block.size < min(_LEFT_FREE_BYTES, disk.total // 50):
            raise OSError(errno.ENOSPC, f"the disk of {self._root.parent} is nearly full")
        path = folder / f"{block.name}{_BLOCK}"
        with locked_file(folder, "{}" + _PARTIAL, 0o600) as (atomic_file, file):
            write_block(file, block, data)
            file.flush()  # No fsync is needed, as a file that a power cut tears fails its checksum.
            atomic_file.replace(path)
        self._entries[path] = StoredBlock(path, block, time.time())
        self._note_change(folder)

    def touch(self, folder: Path, names: Iterable[str]) -> list[str]:
        """Mark blocks as used now. Returns the names of those that are missing."""
        missing = []
        for name in names:
            path = folder / f"{name}{_BLOCK}"
            with suppress(OSError):  # On a read-only disk they are still worth reading.
                os.utime(path)
            try:
                path.stat()
            except OSError:
                missing.append(name)
                self._entries.pop(path, None)
            if entry := self._entries.get(path):
                entry.used_at = time.time()
        return missing

    def pin(self, folder: Path, name: str, label: str) -> None:
        """Move the label here from any block that had it, such as one under an earlier key."""
        marker = folder / f"{name}.{label}{_PIN}"
        marker.touch(0o600)
        if label != VARIANT:
            for other in set(self._root.glob(f"*/*.{label}{_PIN}")) - {marker}:
                other.unlink(missing_ok=True)
        self._fresh_until = 0

    def unpin(self, labels: Collection[str]) -> None:
        for label in labels:
            for marker in self._root.glob(f"*/*.{label}{_PIN}"):
                marker.unlink(missing_ok=True)

    def expire(self, expiry: float) -> list[StoredBlock]:
        """Remove unpinned blocks that have had no use for so many seconds. Returns the rest."""
        for entry in expired(self.scan(), time.time() - expiry):
            self.remove(entry.path.parent, entry.block.name)
        return list(self._entries.values())

    def remove(self, folder: Path, name: str) -> None:
        path = folder / f"{name}{_BLOCK}"
        entry = self._entries.pop(path, None)
        _unlink(path, entry.labels if entry else ())
        self._note_change(folder)

    def make_room(self, size: int, limit: int, kept: str = "") -> tuple[bool, list[str]]:
        """Evict until `size` more bytes fit. Returns whether they do, and the evicted names.

        Nothing is evicted for a block that would not fit anyway.
        """
        if time.monotonic() > self._fresh_until or _folder_times(self._root) != self._folder_times:
            self.scan()
        entries = list(self._entries.values())
        total = size + sum(entry.block.size for entry in entries)
        if total <= limit:
            return True, []
        pinned = {entry.block.name for entry in entries if entry.is_pinned}
        victims = []
        for entry in eviction_order(entries, pinned | {kept}, time.time()):
            victims.append(entry)
            total -= entry.block.size
            if total <= limit * LOW_WATER:
                break
        if size and total > limit:
            return False, []
        for entry in victims:
            self.remove(entry.path.parent, entry.block.name)
        return True, [entry.block.name for entry in victims]

    def clear(self, weights: str | None = None) -> int:
        """Remove the files of these weights, or of all weights. Returns the bytes freed."""
        size, failure = 0, None
        for folder in self._root.glob(f"{weights_prefix(weights) if weights else ''}*"):
            for path in folder.glob("*"):
                try:
                    size += path.stat().st_size
                    path.unlink()
                except FileNotFoundError:
                    pass
                except OSError as error:
                    failure = error
            with suppress(OSError):  # A worker may be writing there again.
                folder.rmdir()
        if failure:
            raise PunaError(f"some saved prompts could not be removed: {failure}")
        return size

    def _note_change(self, folder: Path) -> None:
        with suppress(OSError):
            self._folder_times[folder] = folder.stat().st_mtime_ns

    def _examine(self, path: Path) -> StoredBlock | None:
        try:
            with path.open("rb") as file:
                return StoredBlock(path, read_block(file, path.stem), 0)
        except DamagedError as error:
            self._discard(path, error)
            return None

    def _discard(self, path: Path, error: DamagedError) -> None:
        self._report(f"removing the damaged snapshot {path.name}: {error}")
        _unlink(path)


def weights_prefix(weights: str) -> str:
    return f"{digest(os.fsencode(weights))[:16]}-"


def _files(root: Path) -> list[Path]:
    return [Path(folder, name) for folder, _, names in os.walk(root) for name in names]


def _folder_times(root: Path) -> dict[Path, int]:
    """The folders' modification times show cheaply that another worker has written."""
    try:
        return {folder: folder.stat().st_mtime_ns for folder in root.iterdir()}
    except OSError:
        return {}


def _block_of(marker: Path) -> Path:
    return marker.with_name(marker.name.partition(".")[0] + _BLOCK)


def _labels(paths: Iterable[Path]) -> dict[Path, set[str]]:
    """The pin labels of each block, keyed by the block's path."""
    labels: dict[Path, set[str]] = {}
    for marker in paths:
        if marker.suffix == _PIN:
            labels.setdefault(_block_of(marker), set()).add(marker.stem.partition(".")[2])
    return labels


def _unlink(path: Path, labels: Iterable[str] = ()) -> None:
    for each in (path, *(path.with_suffix(f".{label}{_PIN}") for label in labels)):
        with suppress(OSError):
            each.unlink()
