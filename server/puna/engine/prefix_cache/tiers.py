"""The two tiers in which saved blocks are kept: RAM and disk."""

import math
import sys
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from puna.engine.prefix_cache.block_tree import BlockNode, BlockTree
from puna.errors import PunaError
from puna.snapshots.blocks import (
    LOW_WATER,
    Block,
    BlockData,
    eviction_order,
    expired,
    expiry_interval,
)
from puna.snapshots.disk_store import VARIANT, DiskStore, StoredBlock

MissingBlocks = Future[list[str]]  # It yields the names of blocks that are not on disk.

# Blocks wait for the disk in RAM, however low the limit on that is.
_MIN_BACKLOG_BYTES = 128 * 2**20


def report(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class DiskTier:
    """One model's folder of the disk store. Threads do its I/O, so that no step waits."""

    def __init__(self, home: Path, weights: str, key: str, limit: int) -> None:
        self.write_error = ""
        self._disk_store = DiskStore(home, report)
        self._folder = self._disk_store.folder(weights, key)
        self._limit = limit
        self._writer = ThreadPoolExecutor(1)  # A single thread keeps the changes in order.
        self._readers = ThreadPoolExecutor(2)

    def open(self) -> list[StoredBlock]:
        """This model's blocks, each after the one that it builds on."""
        entries = self._disk_store.scan()
        # The limit may have been lowered since the last run.
        _, evicted = self._disk_store.make_room(0, self._limit)
        gone = set(evicted)
        entries = [entry for entry in entries if entry.block.name not in gone]
        own = [entry for entry in entries if entry.path.parent == self._folder]
        weights = self._folder.name.partition("-")[0]
        if not own and any(e.path.parent.name.startswith(weights) for e in entries):
            report("prompts saved with other settings or another version are left to expire")
        return sorted(own, key=lambda entry: entry.block.start)

    def read(self, name: str) -> Future[BlockData | None]:
        return self._readers.submit(self._disk_store.read, self._folder, name)

    def write(self, block: Block, data: BlockData) -> MissingBlocks:
        return self._writer.submit(self._write, block, data)

    def touch(self, names: list[str]) -> MissingBlocks:
        return self._writer.submit(self._disk_store.touch, self._folder, names)

    def remove(self, name: str) -> Future[None]:
        return self._writer.submit(self._disk_store.remove, self._folder, name)

    def pin(self, name: str, label: str) -> Future[None]:
        return self._writer.submit(self._disk_store.pin, self._folder, name, label)

    def close(self) -> None:
        self._writer.shutdown()
        self._readers.shutdown()

    def _write(self, block: Block, data: BlockData) -> list[str]:
        if block.start and self._disk_store.touch(self._folder, [block.parent]):
            return [block.parent, block.name]
        fits, evicted = self._disk_store.make_room(block.size, self._limit, block.parent)
        write_error = "" if fits else f"it does not fit in PUNA_CACHE_DISK ({self._limit:,} bytes)"
        if fits:
            try:
                self._disk_store.write(self._folder, block, data)
            except OSError as error:
                write_error = str(error)
        if write_error and not self.write_error:
            lost = "a prompt could not be saved to disk, so it will not survive a restart"
            report(f"{lost}: {write_error}")
        self.write_error = write_error
        return [*evicted, block.name] if write_error else evicted


class Snapshots:
    """Keeps blocks in RAM and on disk, within the limits. Call it from the step loop only."""

    def __init__(
        self, key: str, ram_limit: int, disk: DiskTier | None, expiry: float = math.inf
    ) -> None:
        self.expiry = expiry  # An unpinned prompt goes after this many seconds without use.
        self._next_expiry_at = 0.0
        self.tree = BlockTree(key)
        self.disk = disk
        self.has_left_disk = False
        self.is_on = bool(ram_limit or disk)  # It never changes, as running jobs rely on it.
        self._ram_limit = self._initial_ram_limit = ram_limit
        self.ram_bytes = 0
        self.losses = 0  # This counts the times that blocks vanished from the disk.
        self._backlog_bytes = 0
        self._disk_tasks: deque[tuple[Future[Any], BlockNode | None]] = deque()
        if disk:
            self._load_index(disk)

    @property
    def has_disk_tasks(self) -> bool:
        return bool(self._disk_tasks)

    @property
    def is_backed_up(self) -> bool:
        return self._backlog_bytes > max(self._ram_limit, _MIN_BACKLOG_BYTES)

    def has_ram_for(self, block: Block) -> bool:
        """Whether this block is small enough to be likely to stay in RAM."""
        return 8 * block.size <= self._ram_limit

    def limit_ram(self, headroom: int) -> None:
        """Allow this much more RAM than is in use, within the initial limit."""
        self._ram_limit = min(self.ram_bytes + headroom, self._initial_ram_limit)

    def leave_disk(self) -> None:
        """Forget all, and keep to RAM from now on."""
        self.forget_all()
        self.disk, self.has_left_disk = None, True

    def add(self, block: Block, data: BlockData, *, for_disk: bool) -> BlockNode:
        """If there is no room for the block, it is evicted again at once."""
        node = BlockNode(block, time.time(), data)
        self.tree.add(node)
        self.ram_bytes += block.size
        if for_disk:
            self._write(node)
        self._fit_ram()
        return node

    def use(self, path: list[BlockNode]) -> None:
        now = time.time()
        for node in path:
            node.used_at = now
        names = [node.block.name for node in path if node.is_on_disk]
        if self.disk and names:
            self._disk_tasks.append((self.disk.touch(names), None))

    def write_to_disk(self, path: list[BlockNode]) -> None:
        """Write the blocks that are only in RAM."""
        for node in path:
            self._write(node)

    def pin(self, node: BlockNode, label: str) -> None:
        """Pin a block. Raises if its file, or an ancestor's, has vanished."""
        assert self.disk
        path = [node]
        while parent := self.tree.nodes.get(path[-1].block.parent):
            path.append(parent)
        self.use(path)
        self.finish_disk_tasks()
        if not all(each.is_on_disk for each in path):
            raise PunaError("it could not be saved: it was cleared or evicted meanwhile")
        try:
            self.disk.pin(node.block.name, label).result()
        except OSError as error:
            raise PunaError(f"it could not be saved: {error}") from None
        node.is_pinned |= label != VARIANT

    def expire(self) -> float | None:
        """Drop the blocks that have expired. Returns the seconds after which to call again."""
        if math.isinf(self.expiry):
            return None
        now = time.time()
        if now >= self._next_expiry_at:
            nodes = list(self.tree.nodes.values())
            ends = (node.used_at + self.expiry - now for node in nodes)
            wait = min((each for each in ends if each > 0), default=self.expiry)
            self._next_expiry_at = now + max(wait, expiry_interval(self.expiry) / 10)
            for node in expired(nodes, now - self.expiry):
                self.discard(node)
            for node in nodes:  # The front may have taken its pin away, and removed its file.
                if node.is_on_disk and node.used_at < now - self.expiry:
                    self._release(node)
        return self._next_expiry_at - now

    def fetch(self, node: BlockNode) -> Future[BlockData | None]:
        if node.data is None and self.disk:
            return self.disk.read(node.block.name)
        at_hand: Future[BlockData | None] = Future()
        at_hand.set_result(node.data)
        return at_hand

    def discard(self, node: BlockNode) -> None:
        """Remove a block and all that build on it, wherever they are."""
        if not self.holds(node):
            return
        for member in reversed(self.tree.remove(node)):
            self._release(member)
            if self.disk and (member.is_on_disk or member.is_being_written):
                self._disk_tasks.append((self.disk.remove(member.block.name), None))

    def holds(self, node: BlockNode) -> bool:
        return self.tree.nodes.get(node.block.name) is node

    def forget_all(self) -> None:
        """Empty the RAM and the index. The caller removes the files."""
        self.finish_disk_tasks()
        for node in self.tree.nodes.values():
            self._release(node)
        self.tree.clear()

    def collect(self) -> None:
        """Take note of what the disk's thread has finished."""
        while self._disk_tasks and self._disk_tasks[0][0].done():
            task, written = self._disk_tasks.popleft()
            if written:
                written.is_being_written, written.is_on_disk = False, True
                self._backlog_bytes -= written.block.size
            gone = list(filter(None, map(self.tree.nodes.get, task.result() or ())))
            # Blocks that our own writes evicted are not saved again: that would only evict the
            # rest.
            self.losses += not written and any(node.is_on_disk for node in gone)
            for node in gone:
                node.is_on_disk = node.is_pinned = False
                if node.data is None:
                    self.discard(node)
            if written:
                self._fit_ram()

    def finish_disk_tasks(self) -> None:
        while self._disk_tasks:
            wait([self._disk_tasks[0][0]])
            self.collect()

    def _load_index(self, disk: DiskTier) -> None:
        for entry in disk.open():
            block = entry.block
            if block.parent in self.tree.nodes or (
                not block.start and self.tree.is_root(block.parent)
            ):
                self.tree.add(
                    BlockNode(block, entry.used_at, is_on_disk=True, is_pinned=entry.is_pinned)
                )
            else:  # Its parent is gone, or was never this model's.
                self._disk_tasks.append((disk.remove(block.name), None))

    def _write(self, node: BlockNode) -> None:
        if node.is_on_disk or node.is_being_written:
            return
        if self.disk and node.data:
            node.is_being_written, node.is_deferred = True, False
            self._backlog_bytes += node.block.size
            self._disk_tasks.append((self.disk.write(node.block, node.data), node))

    def _release(self, node: BlockNode) -> None:
        if node.data is not None:
            node.data = None
            self.ram_bytes -= node.block.size

    def _fit_ram(self) -> None:
        if self.ram_bytes <= self._ram_limit:
            return
        target, now = self._ram_limit * LOW_WATER, time.time()
        held = [node for node in self.tree.nodes.values() if node.data is not None]
        # Blocks that are also on disk go first, because that loses nothing.
        for node in eviction_order((node for node in held if node.is_on_disk), set(), now):
            self._release(node)
            if self.ram_bytes <= target:
                return
        busy = {node.block.name for node in held if node.is_being_written}
        for node in eviction_order((n for n in held if not n.is_on_disk), busy, now):
            if self.ram_bytes - self._backlog_bytes <= target:
                return
            self.discard(node)
