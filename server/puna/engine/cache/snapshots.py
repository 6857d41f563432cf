"""Where each saved block is, in RAM, on disk or both, within the limits. For the loop's thread."""

import math
import time
from collections import deque
from concurrent.futures import Future, wait
from typing import Any

from puna.engine.cache.disk import DiskTier
from puna.engine.cache.tree import BlockNode, BlockTree
from puna.errors import PunaError
from puna.snapshots.blocks import Block, BlockData
from puna.snapshots.eviction import LOW_WATER, eviction_order, expired, expiry_interval
from puna.snapshots.shelf import VARIANT

# Blocks wait for the disk in RAM, however low the limit on that is.
_LEAST_BACKLOG_BYTES = 128 * 2**20


class Snapshots:
    def __init__(
        self, key: str, ram_limit: int, disk: DiskTier | None, expiry: float = math.inf
    ) -> None:
        self.expiry = expiry  # An unpinned prompt goes after this many seconds without use.
        self._next_expiry_at = 0.0
        self.tree = BlockTree(key)
        self.disk = disk
        self.has_left_disk = False
        self.is_on = bool(ram_limit or disk)  # it never changes, as running jobs rely on it
        self._ram_limit = self._highest_ram_limit = ram_limit
        self.ram_bytes = 0
        self.losses = 0  # times that blocks were found gone from the disk
        self._backlog_bytes = 0
        self._disk_tasks: deque[tuple[Future[Any], BlockNode | None]] = deque()
        if disk:
            self._load_index(disk)

    @property
    def has_disk_tasks(self) -> bool:
        return bool(self._disk_tasks)

    @property
    def is_backed_up(self) -> bool:
        return self._backlog_bytes > max(self._ram_limit, _LEAST_BACKLOG_BYTES)

    def limit_ram(self, headroom: int) -> None:
        """They may take this much more than they have, within the limit that they began with."""
        self._ram_limit = min(self.ram_bytes + headroom, self._highest_ram_limit)

    def leave_disk(self) -> None:
        """Forget all, and keep to RAM from now on."""
        self.forget_all()
        self.disk, self.has_left_disk = None, True

    def add(self, block: Block, contents: BlockData, *, for_disk: bool) -> BlockNode:
        """The node is gone again at once if there is no room for it."""
        node = BlockNode(block, time.time(), contents)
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
        """Write those that are only in RAM."""
        for node in path:
            self._write(node)

    def pin(self, node: BlockNode, label: str) -> None:
        """Raises if one of its files has vanished, which the index then knows too."""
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
        """Drop the blocks that have expired. Gives the seconds after which to call again."""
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
        if node.contents is None and self.disk:
            return self.disk.read(node.block.name)
        at_hand: Future[BlockData | None] = Future()
        at_hand.set_result(node.contents)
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
        """Empty the RAM and the index. The files are for the caller to remove."""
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
            # What our own writes evicted is no loss: saving it again would only evict the rest.
            self.losses += not written and any(node.is_on_disk for node in gone)
            for node in gone:
                node.is_on_disk = node.is_pinned = False
                if node.contents is None:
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
                    BlockNode(block, entry.used_at, None, True, is_pinned=entry.is_pinned)
                )
            else:  # what it builds on is gone, or was never this model's
                self._disk_tasks.append((disk.remove(block.name), None))

    def _write(self, node: BlockNode) -> None:
        if node.is_on_disk or node.is_being_written:
            return
        if self.disk and node.contents:
            node.is_being_written = True
            self._backlog_bytes += node.block.size
            self._disk_tasks.append((self.disk.write(node.block, node.contents), node))

    def _release(self, node: BlockNode) -> None:
        if node.contents is not None:
            node.contents = None
            self.ram_bytes -= node.block.size

    def _fit_ram(self) -> None:
        if self.ram_bytes <= self._ram_limit:
            return
        target, now = self._ram_limit * LOW_WATER, time.time()
        held = [node for node in self.tree.nodes.values() if node.contents is not None]
        # Letting go of what is on disk too loses nothing.
        for node in eviction_order((node for node in held if node.is_on_disk), set(), now):
            self._release(node)
            if self.ram_bytes <= target:
                return
        busy = {node.block.name for node in held if node.is_being_written}
        for node in eviction_order((n for n in held if not n.is_on_disk), busy, now):
            if self.ram_bytes - self._backlog_bytes <= target:
                return
            self.discard(node)
