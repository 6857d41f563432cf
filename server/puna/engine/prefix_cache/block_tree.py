"""A prefix tree of one model's saved blocks. It does no I/O."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field

from puna.engine.kv_slots import common_prefix
from puna.messages.generate import Adapter
from puna.snapshots.blocks import (
    ANY_TOKEN,
    BLOCK_TOKENS,
    PUBLIC,
    TOKEN_BYTES,
    Block,
    BlockData,
    block_name,
    digest,
    pack,
)

_BLOCK_BYTES = BLOCK_TOKENS * TOKEN_BYTES
_MODEL_DIGITS = 8  # The roots of all of a model's adapter sets share this many leading digits.


@dataclass(eq=False, slots=True)
class BlockNode:
    block: Block
    used_at: float
    data: BlockData | None = None  # It is None unless the block is in RAM.
    is_on_disk: bool = False
    is_being_written: bool = False
    is_pinned: bool = False
    is_deferred: bool = False  # It goes to disk only when the model is unloaded.


@dataclass(frozen=True, slots=True)
class PrefixMatch:
    path: list[BlockNode] = field(default_factory=list)  # The last block may reach past `position`.
    position: int = 0

    def up_to(self, limit: int) -> "PrefixMatch":
        position = min(self.position, limit)
        return PrefixMatch([node for node in self.path if node.block.start < position], position)


def _tokens_of(node: BlockNode) -> bytes:
    return node.block.tokens


class BlockTree:
    """Finds saved prefixes of a sequence, which is given as packed tokens.

    Only a whole block that is not a checkpoint has children. A search sees the public blocks and
    those of one owner, which may build on public ones.
    """

    def __init__(self, key: str) -> None:
        self.key = key
        self.owner = PUBLIC
        self.nodes: dict[str, BlockNode] = {}
        # Children are keyed by parent and then by owner. Each list is sorted by tokens, so the best
        # match for a prompt is next to where the prompt would be inserted.
        self._children: dict[str, dict[str, list[BlockNode]]] = {}

    def under(self, adapters: tuple[Adapter, ...], owner: str | None = None) -> "BlockTree":
        """The same blocks, as a job with these adapters and this owner sees them."""
        view = copy(self)
        if owner is not None:
            view.owner = digest(owner.encode())
        if adapters:
            own = digest(" ".join([self.key, *(each.digest for each in adapters)]).encode())
            view.key = self.key[:_MODEL_DIGITS] + own[_MODEL_DIGITS:]
        return view

    def is_root(self, name: str) -> bool:
        """Whether this names a root of this model, with any adapters or none."""
        return name.startswith(self.key[:_MODEL_DIGITS])

    def add(self, node: BlockNode) -> None:
        self.nodes[node.block.name] = node
        by_owner = self._children.setdefault(node.block.parent, {})
        insort(by_owner.setdefault(node.block.owner, []), node, key=_tokens_of)

    def remove(self, node: BlockNode) -> list[BlockNode]:
        """Remove a node and its descendants, and return them."""
        subtree = list(self._subtree(node))
        by_owner = self._children[node.block.parent]
        by_owner[node.block.owner].remove(node)
        if not by_owner[node.block.owner]:
            del by_owner[node.block.owner]
        for member in subtree:
            del self.nodes[member.block.name]
            self._children.pop(member.block.name, None)
        return subtree

    def clear(self) -> None:
        self.nodes.clear()
        self._children.clear()

    def parent_after(self, path: list[BlockNode]) -> str:
        return path[-1].block.name if path else self.key

    def whole_blocks(self, sequence: bytes) -> list[BlockNode]:
        return max(self._chains(sequence), key=len)

    def public_prefix(self, sequence: bytes) -> PrefixMatch:
        """The longest match with warmed text, to the token."""
        return self._nearest(self._follow([], sequence, PUBLIC), sequence, PUBLIC)

    def longest_prefix(self, sequence: bytes, round_down: Callable[[int], int]) -> PrefixMatch:
        """The longest reusable prefix.

        A match with the owner's blocks is rounded down, unless it covers a whole stored prompt or
        reply.
        """
        matches = [self.public_prefix(sequence)]
        for path in self._chains(sequence):
            nearest = self._nearest(path, sequence, self.owner)
            matches.append(nearest.up_to(round_down(nearest.position)))
            for node in self._children_of(path, self.owner):
                block = node.block
                is_open = block.next_token == ANY_TOKEN or _can_resume(block, sequence)
                for end in (*block.prompt_ends, block.end) if is_open else block.prompt_ends:
                    tokens = block.tokens[: (end - block.start) * TOKEN_BYTES]
                    if sequence.startswith(tokens, block.start * TOKEN_BYTES):
                        matches.append(PrefixMatch([*path, node], end))
        return max(matches, key=lambda match: match.position)

    def latest_checkpoint(self, sequence: bytes, limit: int) -> PrefixMatch:
        """The last checkpoint up to position `limit` from which this sequence may resume."""
        before = self.prefixes_of(sequence[: limit * TOKEN_BYTES])
        checkpoints = (node for node in before if _can_resume(node.block, sequence))
        if not (last := max(checkpoints, key=lambda node: node.block.end, default=None)):
            return PrefixMatch()
        path = [last]
        while path[-1].block.start:
            path.append(self.nodes[path[-1].block.parent])
        return PrefixMatch(path[::-1], last.block.end)

    def prefixes_of(self, sequence: bytes) -> list[BlockNode]:
        """Every block that lies wholly within a sequence."""
        found: list[BlockNode] = []
        parents = [self.key]
        while parents:
            by_owner = self._children.get(parents.pop(), {})
            for owner in dict.fromkeys((PUBLIC, self.owner)):
                for node in by_owner.get(owner, ()):
                    if sequence.startswith(node.block.tokens, node.block.start * TOKEN_BYTES):
                        found.append(node)
                        parents.append(node.block.name)
        return found

    def leads_to_pin(self, node: BlockNode) -> bool:
        return any(member.is_pinned for member in self._subtree(node))

    def replaced_by(self, path: list[BlockNode], cutoff: int) -> list[BlockNode]:
        """The blocks that a newly saved path supersedes: its chat's turns before `cutoff`."""
        replaced = []
        for own in path:
            for other in self._children.get(own.block.parent, {}).get(self.owner, ()):
                if other is not own and self._is_replaced(other, own, cutoff):
                    replaced.append(other)
        return replaced

    def _is_replaced(self, other: BlockNode, own: BlockNode, cutoff: int) -> bool:
        if other.is_pinned:
            return False
        if not other.block.is_checkpoint and own.block.tokens.startswith(other.block.tokens):
            # A twin of a public block stays, as other chats may build on it.
            return not own.block.is_checkpoint and other.block.end < own.block.end
        if other.block.message_end >= min(cutoff, own.block.end + 1):
            return False
        # Such a branch holds only replies to prompts that this chat has since gone beyond.
        reached = min(cutoff - 1, own.block.start + _common_tokens(own.block.tokens, other))
        return all(
            node.block.message_end <= reached and not node.is_pinned
            for node in self._subtree(other)
        )

    def _chains(self, sequence: bytes) -> list[list[BlockNode]]:
        """Every path of whole blocks that starts with public ones and goes on with the owner's."""
        public = self._follow([], sequence, PUBLIC)
        trunks = (public[:depth] for depth in reversed(range(len(public))))
        branching = [public, *(trunk for trunk in trunks if self._children_of(trunk, self.owner))]
        return [self._follow(trunk, sequence, self.owner) for trunk in branching]

    def _follow(self, trunk: list[BlockNode], sequence: bytes, owner: str) -> list[BlockNode]:
        path = list(trunk)
        end = len(sequence) - _BLOCK_BYTES + 1
        for start in range(len(trunk) * _BLOCK_BYTES, end, _BLOCK_BYTES):
            tokens = sequence[start : start + _BLOCK_BYTES]
            name = block_name(self.parent_after(path), start // TOKEN_BYTES, tokens, False, owner)
            if not (node := self.nodes.get(name)):
                break
            path.append(node)
        return path

    def _nearest(self, path: list[BlockNode], sequence: bytes, owner: str) -> PrefixMatch:
        """The whole blocks of `path`, and then as many tokens as any next block has in common."""
        start = len(path) * BLOCK_TOKENS
        rest = sequence[start * TOKEN_BYTES :][:_BLOCK_BYTES]
        children = self._children_of(path, owner)
        place = bisect_left(children, rest, key=_tokens_of)
        best = PrefixMatch(path, start)
        for node in children[max(0, place - 1) : place + 1]:
            position = start + _common_tokens(rest, node)
            if position > best.position:
                best = PrefixMatch([*path, node], position)
        return best

    def _children_of(self, path: list[BlockNode], owner: str) -> list[BlockNode]:
        return self._children.get(self.parent_after(path), {}).get(owner, [])

    def _subtree(self, node: BlockNode) -> Iterator[BlockNode]:
        waiting = [node]
        while waiting:
            member = waiting.pop()
            for children in self._children.get(member.block.name, {}).values():
                waiting += children
            yield member


def _can_resume(block: Block, sequence: bytes) -> bool:
    needed = b"" if block.next_token == ANY_TOKEN else pack([block.next_token])
    return block.is_checkpoint and sequence.startswith(needed, block.end * TOKEN_BYTES)


def _common_tokens(tokens: bytes, node: BlockNode) -> int:
    return common_prefix(tokens, node.block.tokens) // TOKEN_BYTES
