"""Every saved block of one model, by prefix. Plain data: it does no I/O."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field

from puna.engine.ledger import common_prefix
from puna.snapshots.blocks import BLOCK_TOKENS, TOKEN_BYTES, Block, Contents, block_name, digest
from puna.types import Adapter

_BLOCK_BYTES = BLOCK_TOKENS * TOKEN_BYTES
_FAMILY_DIGITS = 8  # of a key, with which those of its adapters start too


@dataclass(eq=False, slots=True)
class Node:
    block: Block
    used_at: float
    contents: Contents | None = None  # while it is in RAM
    is_on_disk: bool = False
    is_being_written: bool = False
    is_pinned: bool = False


@dataclass(frozen=True, slots=True)
class Match:
    path: list[Node] = field(default_factory=list)  # the last may reach beyond `position`
    position: int = 0


def _tokens_of(node: Node) -> bytes:
    return node.block.tokens


class Tree:
    """Sequences are packed tokens. Only a whole block that is not a checkpoint has children."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.nodes: dict[str, Node] = {}
        # Sorted by tokens, so that the nearest to a prompt is next to where that would stand.
        self._children: dict[str, list[Node]] = {}

    def under(self, adapters: tuple[Adapter, ...]) -> "Tree":
        """The same blocks, searched from the root of those that these adapters computed."""
        if not adapters:
            return self
        view = copy(self)
        own = digest(" ".join([self.key, *(each.digest for each in adapters)]).encode())
        view.key = self.key[:_FAMILY_DIGITS] + own[_FAMILY_DIGITS:]
        return view

    def is_root(self, name: str) -> bool:
        """Of this model, with any adapters or none."""
        return name.startswith(self.key[:_FAMILY_DIGITS])

    def add(self, node: Node) -> None:
        self.nodes[node.block.name] = node
        insort(self._children.setdefault(node.block.parent, []), node, key=_tokens_of)

    def remove(self, node: Node) -> list[Node]:
        """Take a node out, and all that build on it."""
        family = list(self._family(node))
        siblings = self._children[node.block.parent]
        siblings.remove(node)
        if not siblings:
            del self._children[node.block.parent]
        for member in family:
            del self.nodes[member.block.name]
            self._children.pop(member.block.name, None)
        return family

    def clear(self) -> None:
        self.nodes.clear()
        self._children.clear()

    def parent_after(self, path: list[Node]) -> str:
        return path[-1].block.name if path else self.key

    def whole_blocks(self, sequence: bytes) -> list[Node]:
        path: list[Node] = []
        for start in range(0, len(sequence) - _BLOCK_BYTES + 1, _BLOCK_BYTES):
            tokens = sequence[start : start + _BLOCK_BYTES]
            name = block_name(self.parent_after(path), start // TOKEN_BYTES, tokens, False)
            node = self.nodes.get(name)
            if not node:
                break
            path.append(node)
        return path

    def longest_prefix(self, sequence: bytes) -> Match:
        path = self.whole_blocks(sequence)
        start = len(path) * BLOCK_TOKENS
        rest = sequence[start * TOKEN_BYTES :][:_BLOCK_BYTES]
        children = self._children.get(self.parent_after(path), [])
        place = bisect_left(children, rest, key=_tokens_of)
        best = Match(path, start)
        for node in children[max(0, place - 1) : place + 1]:
            position = start + _common_tokens(rest, node)
            if position > best.position:
                best = Match([*path, node], position)
        return best

    def latest_checkpoint(self, sequence: bytes) -> Match:
        path = self.whole_blocks(sequence)
        for depth in reversed(range(len(path) + 1)):
            offset = depth * _BLOCK_BYTES
            checkpoints = [
                node
                for node in self._children.get(self.parent_after(path[:depth]), [])
                if node.block.is_checkpoint and sequence.startswith(node.block.tokens, offset)
            ]
            if checkpoints:  # each is a prefix of the next
                return Match([*path[:depth], checkpoints[-1]], checkpoints[-1].block.end)
        return Match()

    def prefixes_of(self, sequence: bytes) -> list[Node]:
        """Every block that lies wholly within a sequence."""
        parents = [self.key, *(node.block.name for node in self.whole_blocks(sequence))]
        return [
            node
            for depth, parent in enumerate(parents)
            for node in self._children.get(parent, [])
            if sequence.startswith(node.block.tokens, depth * _BLOCK_BYTES)
        ]

    def leads_to_pin(self, node: Node) -> bool:
        return any(member.is_pinned for member in self._family(node))

    def replaced_by(self, path: list[Node], horizon: int) -> list[Node]:
        """What a sequence that was just saved makes useless: its chat's turns before `horizon`."""
        replaced = []
        for own in path:
            for other in self._children.get(own.block.parent, []):
                if other is not own and self._is_replaced(other, own, horizon):
                    replaced.append(other)
        return replaced

    def _is_replaced(self, other: Node, own: Node, horizon: int) -> bool:
        if other.is_pinned:
            return False
        if not other.block.is_checkpoint and own.block.tokens.startswith(other.block.tokens):
            return not own.block.is_checkpoint
        if other.block.stem >= min(horizon, own.block.end + 1):
            return False
        # All that is lost is replies to prompts which this one has gone beyond.
        reached = min(horizon - 1, own.block.start + _common_tokens(own.block.tokens, other))
        return all(
            node.block.stem <= reached and not node.is_pinned for node in self._family(other)
        )

    def _family(self, node: Node) -> Iterator[Node]:
        waiting = [node]
        while waiting:
            member = waiting.pop()
            waiting += self._children.get(member.block.name, [])
            yield member


def _common_tokens(tokens: bytes, node: Node) -> int:
    return common_prefix(tokens, node.block.tokens) // TOKEN_BYTES
