"""Sends a prompt to the replica that has most of it cached, unless that replica is much busier."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

ROUTING_BLOCK_TOKENS = 16
_REMEMBERED_BLOCKS = 2**16  # For each replica, this is a million tokens in about 8 MB.

# Each application's watcher is told when its replicas change. This cannot live in `serve_router`,
# as Serve makes a copy of that module and its globals.
WATCHERS: dict[str, Callable[[set[str]], object]] = {}


def announce(application: str, replicas: set[str]) -> None:
    if watcher := WATCHERS.get(application):
        watcher(replicas)


def blocks_of(tokens: Sequence[int], seed: Hashable = ()) -> list[int]:
    """Hash each whole block, together with all the blocks before it and `seed`."""
    digest, digests = hash(seed), []
    for end in range(ROUTING_BLOCK_TOKENS, len(tokens) + 1, ROUTING_BLOCK_TOKENS):
        digests.append(digest := hash((digest, *tokens[end - ROUTING_BLOCK_TOKENS : end])))
    return digests


class Prefixes:
    """What a replica was given lately. It is a guess at its cache: a wrong one costs only time."""

    def __init__(self, limit: int = _REMEMBERED_BLOCKS) -> None:
        self._limit = limit
        self._blocks: OrderedDict[int, None] = OrderedDict()  # The oldest comes first.

    def add(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # A prompt's end is then forgotten before its start.
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._limit:
            self._blocks.popitem(last=False)

    def count_held(self, blocks: list[int]) -> int:
        missing = (index for index, block in enumerate(blocks) if block not in self._blocks)
        return next(missing, len(blocks))


@dataclass(eq=False, kw_only=True)
class Candidate:
    busy: int = 0  # This counts its requests that are running or queued.
    chosen_at: float = 0
    prefixes: Prefixes = field(default_factory=Prefixes)


Chosen = TypeVar("Chosen", bound=Candidate)


def choose_replica(candidates: Sequence[Chosen], blocks: list[int], slots: int) -> Chosen:
    """Each block saved is worth one more request in the way, up to half of the slots.

    So the opening that a template gives to every prompt does not draw them all to one replica.
    """
    held = {each: each.prefixes.count_held(blocks) for each in candidates}
    idlest = min(candidates, key=lambda each: (each.busy, -held[each], each.chosen_at))
    worthwhile = [
        each
        for each in candidates
        if each.busy - idlest.busy <= min(held[each] - held[idlest], slots / 2)
    ]
    return min(worthwhile, key=lambda each: (-held[each], each.busy, each.chosen_at))
