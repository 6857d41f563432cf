"""One model's part of the shelf, worked by threads so that no step waits for a disk."""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from puna.snapshots.blocks import Block, BlockData
from puna.snapshots.shelf import DiskStore, StoredBlock

MissingBlocks = Future[list[str]]  # the names of the blocks that turned out not to be on disk


def report(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class DiskTier:
    def __init__(self, home: Path, weights: str, key: str, limit: int) -> None:
        self.fault = ""  # why the latest write failed
        self._disk_store = DiskStore(home, report)
        self._folder = self._disk_store.folder(weights, key)
        self._limit = limit
        self._writer = ThreadPoolExecutor(1)  # one, so that changes happen in order
        self._readers = ThreadPoolExecutor(2)

    def open(self) -> list[StoredBlock]:
        """This model's blocks, each after the one that it builds on."""
        entries = self._disk_store.scan()
        _, evicted = self._disk_store.make_room(0, self._limit)  # the limit may have been lowered
        gone = set(evicted)
        entries = [entry for entry in entries if entry.block.name not in gone]
        own = [entry for entry in entries if entry.path.parent == self._folder]
        weights = self._folder.name.partition("-")[0]
        if not own and any(e.path.parent.name.startswith(weights) for e in entries):
            report("prompts saved with other settings or another version are left to expire")
        return sorted(own, key=lambda entry: entry.block.start)

    def read(self, name: str) -> Future[BlockData | None]:
        return self._readers.submit(self._disk_store.read, self._folder, name)

    def write(self, block: Block, contents: BlockData) -> MissingBlocks:
        return self._writer.submit(self._write, block, contents)

    def touch(self, names: list[str]) -> MissingBlocks:
        return self._writer.submit(self._disk_store.touch, self._folder, names)

    def remove(self, name: str) -> Future[None]:
        return self._writer.submit(self._disk_store.remove, self._folder, name)

    def pin(self, name: str, label: str) -> Future[None]:
        return self._writer.submit(self._disk_store.pin, self._folder, name, label)

    def close(self) -> None:
        self._writer.shutdown()
        self._readers.shutdown()

    def _write(self, block: Block, contents: BlockData) -> list[str]:
        if block.start and self._disk_store.touch(self._folder, [block.parent]):
            return [block.parent, block.name]
        fits, evicted = self._disk_store.make_room(block.size, self._limit, block.parent)
        fault = "" if fits else f"it does not fit in PUNA_CACHE_DISK ({self._limit:,} bytes)"
        if fits:
            try:
                self._disk_store.write(self._folder, block, contents)
            except OSError as error:
                fault = str(error)
        if fault and not self.fault:
            report(
                f"a prompt could not be saved to disk, so it will not survive a restart: {fault}"
            )
        self.fault = fault
        return [*evicted, block.name] if fault else evicted
