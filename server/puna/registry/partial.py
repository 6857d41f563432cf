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

SMALLEST_PART = 8 * 2**20
_LARGEST_PART = 2**30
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
        """How many bytes from the start have no gap."""
        return next((part.next for part in self.parts if not part.is_whole), self.size)

    def is_published(self) -> bool:
        try:
            return self._blob.stat().st_size == self.size
        except FileNotFoundError:
            return False

    def saved_bytes(self) -> int:
        """What is on disk, whoever is writing it."""
        if self.is_published():
            return self.size
        return sum(part.completed for part in self._saved_parts() or ())

    def claim(self) -> bool:
        """Become the one writer, unless another download, of any process, is that now."""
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
        self.parts = self._saved_parts() or []
        if not self.parts:
            self.restart()
            self._take_over(self._blob.with_name(f"{self._blob.name}.partial"))

    def restart(self) -> None:
        self._remove_records()
        self._hash, self._hashed = hashlib.sha256(), 0
        step = min(max(-(-self.size // _PART_COUNT), SMALLEST_PART), _LARGEST_PART)
        self.parts = [
            BlobPart(number, offset, min(step, self.size - offset))
            for number, offset in enumerate(range(0, self.size, step))
        ]
        os.ftruncate(self._descriptor, 0)
        os.ftruncate(self._descriptor, self.size)
        for part in self.parts:
            self._record(part)

    def write(self, offset: int, data: bytes | bytearray) -> None:
        """Keeps whatever of `data` continues a part. The rest is here already, or not next."""
        end = offset + len(data)
        for part in self.parts:
            stop = min(end, part.end)
            while offset <= part.next < stop:
                new = memoryview(data)[part.next - offset : stop - offset]
                part.completed += os.pwrite(self._descriptor, new, part.next)
                self._record(part)
        self.hash_more()  # while it is still in the page cache

    def refusal(self) -> str | None:
        with self.path.open("rb") as file:
            return refusal_for_start(file)

    def hash_more(self) -> bool:
        """One short step. False if there was nothing to do."""
        data = os.pread(self._descriptor, min(_HASH_STEP, self.prefix - self._hashed), self._hashed)
        self._hash.update(data)
        self._hashed += len(data)
        return bool(data)

    @property
    def digest(self) -> str:
        """Of what `hash_more` has seen."""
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
        """What has arrived stays for the next pull."""
        if self._descriptor >= 0 and not self._has_saved_data():
            self.discard()
        self._unlock()

    def _take_over(self, start: Path) -> None:
        """An earlier Puna kept the start of a checkpoint's file as a plain one."""
        with suppress(FileNotFoundError), start.open("rb") as file:
            start.unlink()
            while data := file.read(_HASH_STEP):
                self.write(self.completed, data)

    def _has_saved_data(self) -> bool:
        return any(part.completed for part in self._saved_parts() or ())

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
        # One write of a fixed length, over the last: a kill cannot leave half of it.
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

    def _saved_parts(self) -> list[BlobPart] | None:
        """None unless the records cover the file exactly."""
        try:
            if self.path.stat().st_size != self.size:
                return None
            records = [json.loads(path.read_bytes()) for path in self._record_paths()]
            parts = [
                BlobPart(*(int(record[key]) for key in ("N", "Offset", "Size", "Completed")))
                for record in records
            ]
        except (OSError, ValueError, LookupError, TypeError, OverflowError):
            return None
        parts.sort(key=lambda part: part.number)
        end = 0
        for number, part in enumerate(parts):
            if (part.number, part.offset) != (number, end) or not 0 <= part.completed <= part.size:
                return None
            end = part.end
        return parts if end == self.size else None


def _lock(descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP):  # as on some network file systems
            raise
