"""Tells, by `stat` alone, whether files are still the ones that were read."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self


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


def fingerprint(stamps: Iterable[Stamp]) -> str:
    """In hex. It leaves inodes out, as some file systems number them anew at each mount."""
    facts = (b"%b\0%d\0%d\0" % (os.fsencode(s.path), s.size, s.modified_ns) for s in stamps)
    return hashlib.sha256(b"".join(facts)).hexdigest()
