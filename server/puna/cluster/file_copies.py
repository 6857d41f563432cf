"""A node's copies of the front's files. Each is fetched once and verified by its digest, and its
path takes the place of the front's in messages.

<PUNA_HOME>/copies/v1/<hash of the parts' digests>/<the file's name on the front>
"""

import dataclasses
import hashlib
import logging
import re
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from puna.errors import BadRequestError, PunaError
from puna.gguf.splits import parts_of
from puna.messages.sizes import readable
from puna.store.blobs import Blobs, parse_digest
from puna.util.disk import (
    atomic_file_in,
    digest_of_file,
    remove_abandoned_files,
    require_free_space,
)
from puna.util.stamps import Stamp

log = logging.getLogger(__name__)

MessageT = TypeVar("MessageT")

_TRANSLATION = re.compile(r"([0-9a-f]{32})-00001-of-00002\.gguf")


@dataclass(frozen=True, slots=True)
class FilePart:
    path: Path  # This is its path on the front.
    size: int
    digest: str


def describe_file(path: Path) -> list[FilePart]:
    """List all the parts of a GGUF. This blocks while it hashes any that is not a blob."""
    return [FilePart(each, each.stat().st_size, _digest(Stamp.of(each))) for each in parts_of(path)]


@lru_cache(maxsize=1024)
def _digest(stamp: Stamp) -> str:
    with suppress(BadRequestError):
        return parse_digest(stamp.path.resolve().name)  # A part may be a link to a blob.
    return digest_of_file(stamp.path)


class FileCopies:
    def __init__(self, home: Path, own_blobs: Blobs) -> None:
        self._home, self._folder = home, _folder_in(home)
        self._own_blobs = own_blobs

    def get(self, parts: list[FilePart], read: Callable[[FilePart], Iterable[bytes]]) -> Path:
        """Return the first part's path on this node. This blocks while any part is fetched."""
        if len(parts) == 1 and self._own_blobs.has(parts[0].digest):
            return self._own_blobs.path(parts[0].digest)
        digests = " ".join(part.digest for part in parts)
        folder = self._folder / hashlib.sha256(digests.encode()).hexdigest()[:32]
        if translation := _TRANSLATION.fullmatch(parts[0].path.name):
            # Earlier versions made a whole copy under this name, which nothing else would remove.
            remove_copies({f"{translation[1]}.gguf"}, self._home)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # Another replica on this node may want them too.
            remove_abandoned_files(folder)
            for part in parts:
                if (copy := folder / part.path.name).exists():
                    continue
                if self._own_blobs.has(part.digest):
                    copy.unlink(missing_ok=True)  # It may be a link to a store that has moved.
                    copy.symlink_to(self._own_blobs.path(part.digest).absolute())
                else:
                    _fetch(part, read, folder)
        return folder / parts[0].path.name


def remove_copies(names: Collection[str], home: Path) -> None:
    """Remove the copies of the files that had these names on the front."""
    for path in list(_folder_in(home).glob("*/*")):
        if path.name in names:
            shutil.rmtree(path.parent, ignore_errors=True)


def _folder_in(home: Path) -> Path:
    return home / "copies" / "v1"


def _fetch(part: FilePart, read: Callable[[FilePart], Iterable[bytes]], folder: Path) -> None:
    require_free_space(folder, part.size, f"a copy of {part.path.name}", remedy="move PUNA_HOME")
    log.info("fetching %s (%s) from the front", part.path.name, readable(part.size))
    with atomic_file_in(folder) as atomic_file:
        for chunk in read(part):
            atomic_file.write(chunk)
        if atomic_file.digest != part.digest:
            raise PunaError(
                f"the copy of {part.path} has the digest {atomic_file.digest}, not {part.digest}, "
                "and was discarded. If the file is damaged on the front, pull or create the model "
                "again"
            )
        atomic_file.publish(folder / part.path.name)


def with_paths(message: MessageT, move: Callable[[Path], Path]) -> MessageT:
    """Replace every path in a message's fields and tuples. Lists hold tokens, and are skipped."""
    value: Any = message
    if isinstance(value, Path):
        value = move(value)
    elif type(value) is tuple:
        moved = tuple(with_paths(item, move) for item in value)
        value = value if moved == value else moved
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        own = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        changed = {
            name: new for name, old in own.items() if (new := with_paths(old, move)) is not old
        }
        value = dataclasses.replace(value, **changed) if changed else value
    result: MessageT = value
    return result
