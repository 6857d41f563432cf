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

_TICK_SECONDS = 2  # of the coarsest file system's clock
_SAMPLES, _SAMPLE_BYTES = 16, 2**16


@dataclass(frozen=True, slots=True)
class Stamp:
    path: Path
    size: int = 0  # this and the rest are 0 for a file that is not there
    modified_ns: int = 0
    inode: int = 0
    changed_ns: int = 0  # which, unlike the modification time, no program can set back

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
    """What was read from some files."""

    value: Value
    stamps: tuple[Stamp, ...]
    read_at: float

    def is_current(self) -> bool:
        """A file that was new then may have been written again within the tick, to one size."""
        settled_ns = (self.read_at - _TICK_SECONDS) * 1e9
        return all(
            max(each.modified_ns, each.changed_ns) < settled_ns and each.is_current()
            for each in self.stamps
        )


def fingerprint(stamps: Iterable[Stamp]) -> str:
    """In hex, of the files' paths, sizes and modification times."""
    facts = (b"%b\0%d\0%d\0" % (os.fsencode(s.path), s.size, s.modified_ns) for s in stamps)
    return hashlib.sha256(b"".join(facts)).hexdigest()


def revision(stamps: Iterable[Stamp]) -> str:
    """In hex. It tells apart files that have one fingerprint, as after `cp -p` or `rsync -t`.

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
    """In hex. It stands for the digest of files that are too large to hash."""
    return hashlib.sha256((fingerprint(stamps) + revision(stamps)).encode()).hexdigest()
