"""Tells, by `stat` alone, whether files are still the ones that were read."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Generic, Self, TypeVar

Value = TypeVar("Value")

_TICK_SECONDS = 2  # The coarsest file system (FAT) keeps times to this precision.
_SAMPLES, _SAMPLE_BYTES = 16, 2**16


@dataclass(frozen=True, slots=True)
class Stamp:
    path: Path
    size: int = 0  # This and the following fields are 0 for a missing file.
    modified_ns: int = 0
    inode: int = 0
    changed_ns: int = 0  # Unlike the modification time, no program can set this back.

    @classmethod
    def of(cls, path: Path) -> Self:
        try:
            stat = path.stat()
        except OSError:
            return cls(path)
        return cls(path, stat.st_size, stat.st_mtime_ns, stat.st_ino, stat.st_ctime_ns)

    @property
    def exists(self) -> bool:
        return self != Stamp(self.path)

    def is_current(self) -> bool:
        return self == self.of(self.path)


@dataclass(frozen=True, slots=True)
class Stamped(Generic[Value]):
    """A value that was read from files, with the stamps that those files had."""

    value: Value
    stamps: tuple[Stamp, ...]
    read_at: float

    def is_current(self) -> bool:
        """A file read within a tick of its last write may have changed and kept its stamp."""
        settled_ns = (self.read_at - _TICK_SECONDS) * 1e9
        return all(
            max(each.modified_ns, each.changed_ns) < settled_ns and each.is_current()
            for each in self.stamps
        )


def fingerprint(stamps: Iterable[Stamp]) -> str:
    """A hex hash of the files' paths, sizes and modification times."""
    facts = (b"%b\0%d\0%d\0" % (os.fsencode(s.path), s.size, s.modified_ns) for s in stamps)
    return hashlib.sha256(b"".join(facts)).hexdigest()


def revision(stamps: Iterable[Stamp]) -> str:
    """A hex hash that tells apart files with equal fingerprints, as after `cp -p` or `rsync -t`.

    Some file systems keep no change time, and some number inodes anew at each mount. So a sample
    of the contents goes with the change time; hashing them all would take minutes.
    """
    return hashlib.sha256(b"".join(map(_revision, stamps))).hexdigest()


@lru_cache(maxsize=1024)
def _revision(stamp: Stamp) -> bytes:
    digest = hashlib.sha256(b"%d\0" % stamp.changed_ns)
    if stamp.size:
        step = max(_SAMPLE_BYTES, stamp.size // _SAMPLES)
        # A file that cannot be read is refused, by name, when its header is wanted.
        with suppress(OSError), stamp.path.open("rb", buffering=0) as file:
            for offset in range(0, stamp.size, step):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return digest.digest()


def digest_in_place(stamps: Sequence[Stamp]) -> str:
    """A hex hash that stands in for the digest of files that are too large to hash."""
    return hashlib.sha256((fingerprint(stamps) + revision(stamps)).encode()).hexdigest()
