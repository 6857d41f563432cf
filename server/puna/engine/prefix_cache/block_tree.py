"""Every saved block of one model, by prefix. Plain data: it does no I/O."""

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
_FAMILY_DIGITS = 8  # of a key, with which those of its adapters start too


@dataclass(eq=False, slots=True)
class BlockNode:
    block: Block
    used_at: float
    contents: BlockData | None = None  # while it is in RAM
    is_on_disk: bool = False
    is_being_written: bool = False
    is_pinned: bool = False


@dataclass(frozen=True, slots=True)
class PrefixMatch:
    path: list[BlockNode] = field(default_factory=list)  # the last may reach beyond `position`
    position: int = 0

    def up_to(self, limit: int) -> "PrefixMatch":
        position = min(self.position, limit)
        return PrefixMatch([node for node in self.path if node.block.start < position], position)


def _tokens_of(node: BlockNode) -> bytes:
    return node.block.tokens


class BlockTree:
    """Sequences are packed tokens. Only a whole block that is not a checkpoint has children.

    A search sees the public blocks, and those of one owner. These may build on public ones.
    """

    def __init__(self, key: str) -> None:
        self.key = key
        self.owner = PUBLIC
        self.nodes: dict[str, BlockNode] = {}
        # By parent and then by owner. Each list is sorted by tokens, so that the nearest to a
        # prompt is next to where that would stand.
        self._children: dict[str, dict[str, list[BlockNode]]] = {}

    def under(self, adapters: tuple[Adapter, ...], owner: str | None = None) -> "BlockTree":
        """The same blocks, as a job with these adapters and this owner sees them."""
        view = copy(self)
        if owner is not None:
            view.owner = digest(owner.encode())
        if adapters:
            own = digest(" ".join([self.key, *(each.digest for each in adapters)]).encode())
            view.key = self.key[:_FAMILY_DIGITS] + own[_FAMILY_DIGITS:]
        return view

    def is_root(self, name: str) -> bool:
        """Of this model, with any adapters or none."""
        return name.startswith(self.key[:_FAMILY_DIGITS])

    def add(self, node: BlockNode) -> None:
        self.nodes[node.block.name] = node
        by_owner = self._children.setdefault(node.block.parent, {})
        insort(by_owner.setdefault(node.block.owner, []), node, key=_tokens_of)

    def remove(self, node: BlockNode) -> list[BlockNode]:
        """Take a node out, and all that build on it."""
        family = list(self._family(node))
        by_owner = self._children[node.block.parent]
        by_owner[node.block.owner].remove(node)
        if not by_owner[node.block.owner]:
            del by_owner[node.block.owner]
        for member in family:
            del self.nodes[member.block.name]
            self._children.pop(member.block.name, None)
        return family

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
        """A match with the owner's blocks is rounded down, unless a stored prompt or reply ends."""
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
        """The last one, up to position `limit`, from which this sequence may go on."""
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
        return any(member.is_pinned for member in self._family(node))

    def replaced_by(self, path: list[BlockNode], horizon: int) -> list[BlockNode]:
        """What a sequence that was just saved makes useless: its chat's turns before `horizon`."""
        replaced = []
        for own in path:
            for other in self._children.get(own.block.parent, {}).get(self.owner, ()):
                if other is not own and self._is_replaced(other, own, horizon):
                    replaced.append(other)
        return replaced

    def _is_replaced(self, other: BlockNode, own: BlockNode, horizon: int) -> bool:
        if other.is_pinned:
            return False
        if not other.block.is_checkpoint and own.block.tokens.startswith(other.block.tokens):
            # A twin of a public block stays, as other chats may build on it.
            return not own.block.is_checkpoint and other.block.end < own.block.end
        if other.block.stem >= min(horizon, own.block.end + 1):
            return False
        # All that is lost is replies to prompts which this one has gone beyond.
        reached = min(horizon - 1, own.block.start + _common_tokens(own.block.tokens, other))
        return all(
            node.block.stem <= reached and not node.is_pinned for node in self._family(other)
        )

    def _chains(self, sequence: bytes) -> list[list[BlockNode]]:
        """Each way through whole blocks: some public ones, then the owner's. Most public first."""
        public = self._follow([], sequence, PUBLIC)
        stems = (public[:depth] for depth in reversed(range(len(public))))
        branching = [public, *(stem for stem in stems if self._children_of(stem, self.owner))]
        return [self._follow(stem, sequence, self.owner) for stem in branching]

    def _follow(self, stem: list[BlockNode], sequence: bytes, owner: str) -> list[BlockNode]:
        path = list(stem)
        for start in range(
            len(stem) * _BLOCK_BYTES, len(sequence) - _BLOCK_BYTES + 1, _BLOCK_BYTES
        ):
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

    def _family(self, node: BlockNode) -> Iterator[BlockNode]:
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
