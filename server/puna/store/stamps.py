"""Tells, by `stat` alone, whether files are still the ones that were read."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Self, TypeVar

Value = TypeVar("Value")

_TICK_SECONDS = 2  # of the coarsest file system's clock


@dataclass(frozen=True, slots=True)
class Stamp:
    path: Path
    size: int = 0  # all three are 0 for a file that is not there
    modified_ns: int = 0
    inode: int = 0

    @classmethod
    def of(cls, path: Path) -> Self:
        try:
            stat = path.stat()
        except OSError:
            return cls(path)
        return cls(path, stat.st_size, stat.st_mtime_ns, stat.st_ino)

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
            each.inode and each.modified_ns < settled_ns and each.is_current()
            for each in self.stamps
        )


def fingerprint(stamps: Iterable[Stamp]) -> str:
    """In hex. It leaves inodes out, as some file systems number them anew at each mount."""
    facts = (b"%b\0%d\0%d\0" % (os.fsencode(s.path), s.size, s.modified_ns) for s in stamps)
    return hashlib.sha256(b"".join(facts)).hexdigest()
