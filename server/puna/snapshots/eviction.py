"""Which blocks go first, in RAM and on disk alike."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Protocol, TypeVar

from puna.snapshots.blocks import Block

# Eviction goes on to this share of the limit, so that it does not run again for the next block.
LOW_WATER = 0.95


class Held(Protocol):
    @property
    def block(self) -> Block: ...
    @property
    def used_at(self) -> float: ...
    @property
    def is_pinned(self) -> bool: ...


Item = TypeVar("Item", bound=Held)


def eviction_order(items: Iterable[Item], kept: set[str], now: float) -> Iterator[Item]:
    """By the time that a byte saves, over the time since its last use.

    A block comes only after all that build on it, so those before a `kept` one never come.
    """
    by_name = {item.block.name: item for item in items}
    children = Counter(item.block.parent for item in by_name.values())
    leaves: list[tuple[float, str]] = []

    def offer(name: str) -> None:
        if name in by_name and not children[name] and name not in kept:
            block, age = by_name[name].block, max(now - by_name[name].used_at, 1e-3)
            heapq.heappush(leaves, (block.seconds / block.size / age, name))

    for name in by_name:
        offer(name)
    while leaves:
        item = by_name[heapq.heappop(leaves)[1]]
        yield item
        children[item.block.parent] -= 1
        offer(item.block.parent)


def expired(items: Collection[Item], cutoff: float) -> list[Item]:
    """The blocks that lead neither to a pin nor to a block that was used since `cutoff`."""
    kept = {item.block.name for item in items if item.is_pinned or item.used_at >= cutoff}
    return list(eviction_order(items, kept, cutoff))


def expiry_interval(expiry: float) -> float:
    """The seconds between two searches for expired blocks."""
    return min(max(expiry / 4, 0.5), 300)
