"""An unfinished blob, kept as Ollama keeps one, so that either program can finish it.

`<blob>-partial` is a sparse file of the full size, and `<blob>-partial-<n>` says how much of its
nth part has arrived. Every method blocks on the disk.
"""

import errno
import fcntl
import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from puna.gguf.ollama_layouts import refusal_for_start

MIN_PART_BYTES = 8 * 2**20
_MAX_PART_BYTES = 2**30
_PART_COUNT = 64
_RECORD_BYTES = 128
_HASH_STEP = 2**20


@dataclass(slots=True)
class BlobPart:
    number: int
    offset: int
    size: int
    completed: int = 0

    @property
    def next(self) -> int:
        return self.offset + self.completed

    @property
    def end(self) -> int:
        return self.offset + self.size

    @property
    def is_whole(self) -> bool:
        return self.completed == self.size


class PartialBlob:
    def __init__(self, blob: Path, size: int) -> None:
        self.size = size
        self.parts: list[BlobPart] = []
        self._blob = blob
        self.path = blob.with_name(f"{blob.name}-partial")
        self._descriptor = -1
        self._hash = hashlib.sha256()
        self._hashed = 0

    @property
    def completed(self) -> int:
        return sum(part.completed for part in self.parts)

    @property
    def prefix(self) -> int:
        """The number of bytes from the start that have arrived without a gap."""
        return next((part.next for part in self.parts if not part.is_whole), self.size)

    def is_published(self) -> bool:
        try:
            return self._blob.stat().st_size == self.size
        except FileNotFoundError:
            return False

    def saved_bytes(self) -> int:
        """Reads the records on disk, so it also sees another process's progress."""
        if self.is_published():
            return self.size
        return sum(part.completed for part in self._saved_parts())

    def claim(self) -> bool:
        """Become the only writer. Returns False if another download, in any process, is writing."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            with suppress(BlockingIOError, FileNotFoundError):
                _lock(descriptor)
                # The last writer may have renamed the file between the open and the lock.
                if os.path.samestat(os.fstat(descriptor), self.path.stat()):
                    self._descriptor = os.dup(descriptor)
        finally:
            os.close(descriptor)
        return self._descriptor >= 0

    def resume(self) -> None:
        self.parts = self._saved_parts()
        if not self.parts:
            self.restart()

    def restart(self) -> None:
        self._remove_records()
        self._hash, self._hashed = hashlib.sha256(), 0
        step = min(max(-(-self.size // _PART_COUNT), MIN_PART_BYTES), _MAX_PART_BYTES)
        self.parts = [
            BlobPart(number, offset, min(step, self.size - offset))
            for number, offset in enumerate(range(0, self.size, step))
        ]
        os.ftruncate(self._descriptor, 0)
        os.ftruncate(self._descriptor, self.size)
        for part in self.parts:
            self._record(part)

    def write(self, offset: int, data: bytes | bytearray) -> None:
        """Writes only the bytes that continue a part, so that no part ever has a gap."""
        end = offset + len(data)
        for part in self.parts:
            stop = min(end, part.end)
            while offset <= part.next < stop:
                new = memoryview(data)[part.next - offset : stop - offset]
                part.completed += os.pwrite(self._descriptor, new, part.next)
                self._record(part)
        self.hash_more()  # The data is still in the page cache.

    def refusal(self) -> str | None:
        with self.path.open("rb") as file:
            return refusal_for_start(file)

    def hash_more(self) -> bool:
        """Hashes one more chunk. Returns False if there was none."""
        data = os.pread(self._descriptor, min(_HASH_STEP, self.prefix - self._hashed), self._hashed)
        self._hash.update(data)
        self._hashed += len(data)
        return bool(data)

    @property
    def digest(self) -> str:
        """The digest of the bytes that have been hashed so far."""
        return f"sha256:{self._hash.hexdigest()}"

    def publish(self) -> None:
        os.fsync(self._descriptor)
        self._remove_records()
        self.path.replace(self._blob)
        self._unlock()

    def discard(self) -> None:
        self._remove_records()
        self.path.unlink(missing_ok=True)
        self._unlock()

    def close(self) -> None:
        """Keeps what has arrived for the next pull."""
        if self._descriptor >= 0 and not any(part.completed for part in self._saved_parts()):
            self.discard()
        self._unlock()

    def _unlock(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1

    def _record(self, part: BlobPart) -> None:
        record = {
            "N": part.number,
            "Offset": part.offset,
            "Size": part.size,
            "Completed": part.completed,
        }
        # One write of a fixed length replaces the record, so a kill cannot leave half of it.
        descriptor = os.open(f"{self.path}-{part.number}", os.O_WRONLY | os.O_CREAT, 0o644)
        try:
            os.write(descriptor, json.dumps(record).ljust(_RECORD_BYTES).encode())
        finally:
            os.close(descriptor)

    def _record_paths(self) -> list[Path]:
        return list(self.path.parent.glob(f"{self.path.name}-*"))

    def _remove_records(self) -> None:
        for path in self._record_paths():
            path.unlink(missing_ok=True)

    def _saved_parts(self) -> list[BlobPart]:
        """Returns no parts unless the records cover the file exactly."""
        try:
            if self.path.stat().st_size != self.size:
                return []
            records = [json.loads(path.read_bytes()) for path in self._record_paths()]
            parts = [
                BlobPart(*(int(record[key]) for key in ("N", "Offset", "Size", "Completed")))
                for record in records
            ]
        except (OSError, ValueError, LookupError, TypeError, OverflowError):
            return []
        parts.sort(key=lambda part: part.number)
        end = 0
        for number, part in enumerate(parts):
            if (part.number, part.offset) != (number, end) or not 0 <= part.completed <= part.size:
                return []
            end = part.end
        return parts if end == self.size else []


def _lock(descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP):  # Some network disks have no locks.
            raise
