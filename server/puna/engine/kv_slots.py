"""The scheduler's model of the unified KV cache, and the search for a prefix to resume from.

llama.cpp has no call that reports its free cells, so they are counted here.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from puna.engine.job import Job

TokensT = TypeVar("TokensT", list[int], bytes)


@dataclass(frozen=True, slots=True)
class Trim:
    """Remove all of a slot's sequence but its first `length` tokens."""

    slot: int
    length: int


@dataclass(frozen=True, slots=True)
class Share:
    """Let an empty slot share the first `length` cells of another."""

    source: int
    slot: int
    length: int


class SlotContents(NamedTuple):
    """A slot, and the job whose first `length` tokens it holds."""

    slot: int
    job: Job
    length: int
    is_idle: bool

    @property
    def may_be_saved(self) -> bool:
        return self.length > 0 and not self.job.is_ephemeral


@dataclass(frozen=True, slots=True)
class Spill:
    """Save a slot's sequence as a snapshot, because a later edit removes it."""

    contents: SlotContents


Edit = Trim | Share | Spill


def common_prefix(first: TokensT, second: TokensT) -> int:
    # Bisection compares slices, which runs in C, and still reads each token about once.
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class KvSlots:
    """Tracks each slot's tokens and shared cells, and queues the matching edits for llama.cpp."""

    def __init__(self, slots: int) -> None:
        self.tokens: list[list[int]] = [[] for _ in range(slots)]
        # Only prefixes are shared, so one length for each pair of slots describes the sharing.
        self._shared = [[0] * slots for _ in range(slots)]
        self._edits: list[Edit] = []
        self.used = 0

    def cells_of(self, slots: list[int]) -> int:
        """The number of cells that these slots hold, counting a shared cell once."""
        return sum(
            len(self.tokens[slot])
            - max((self._shared[slot][other] for other in slots[:index]), default=0)
            for index, slot in enumerate(slots)
        )

    def extend(self, slot: int, tokens: list[int]) -> None:
        self.tokens[slot] += tokens
        self.used += len(tokens)

    def trim(self, slot: int, length: int) -> None:
        held = len(self.tokens[slot])
        if length >= held:
            return
        self.used -= held - max(length, *self._shared[slot])
        del self.tokens[slot][length:]
        self._relate(slot, [min(length, shared) for shared in self._shared[slot]])
        self._edits.append(Trim(slot, length))

    def share(self, source: int, slot: int, length: int) -> None:
        """Make `slot` hold the first `length` tokens of `source`, and nothing else."""
        if slot == source or length == 0:
            self.trim(slot, length)
            return
        self.trim(slot, 0)
        self.tokens[slot] = self.tokens[source][:length]
        lengths = [min(length, shared) for shared in self._shared[source]]
        lengths[source] = length
        self._relate(slot, lengths)
        self._edits.append(Share(source, slot, length))

    def record(self, edit: Edit) -> None:
        """Queue an edit that changes none of the counts."""
        self._edits.append(edit)

    def take_edits(self) -> list[Edit]:
        edits, self._edits = self._edits, []
        return edits

    def _relate(self, slot: int, lengths: list[int]) -> None:
        for other, length in enumerate(lengths):
            self._shared[slot][other] = self._shared[other][slot] = length


@dataclass(frozen=True, slots=True)
class Rewind:
    """How far a model can go back in a sequence that it has computed.

    With a sliding window, it can go back only as long as that window's cells are still there. A
    recurrent model can go back only within its latest batch: to its start, from a copy of the
    state, or to any token if it has kept a state for each.
    """

    window: int = 0
    recurrent: bool = False
    kept_states: int = 0

    @property
    def is_free(self) -> bool:
        return not (self.window or self.recurrent)

    def can_take_back(self, draft_length: int) -> bool:
        """Whether a run with this many tokens after its first can be cut at any of them."""
        return not self.recurrent or draft_length <= self.kept_states

    def has_window_at(self, position: int, oldest: int) -> bool:
        """Whether cells from `oldest` on cover all that a token at this position attends to."""
        return 0 <= oldest <= max(0, position - self.window + 1)

    def allows(self, position: int, length: int, oldest: int) -> bool:
        """Whether a sequence of `length` tokens, with cells from `oldest` on, can resume there."""
        if position == length or self.is_free:
            return True
        return not self.recurrent and self.has_window_at(position, oldest)


@dataclass(frozen=True, slots=True)
class Resume:
    source: int
    position: int


def reusable(job: Job, contents: SlotContents) -> int:
    """The length of the prefix that a job may take from a slot."""
    holder = contents.job
    matched = common_prefix(job.tokens, holder.tokens)
    position = min(matched, holder.public_length)
    if holder.owner == job.owner:
        ends = [*holder.prompt_ends, contents.length] if contents.is_idle else holder.prompt_ends
        position = max(position, job.round_down(matched), *(end for end in ends if end <= matched))
    # Logits are not cached, so even a full match must compute its last token.
    return job.boundary(min(position, contents.length, len(job.tokens) - 1))


def resume_points(
    job: Job, sources: list[SlotContents], rewind: Rewind, oldest: list[int]
) -> list[Resume]:
    """The slots that offer the longest prefix of the prompt, which may be empty."""
    positions = [0] * len(oldest)
    for source in sources:
        position = reusable(job, source)
        if rewind.allows(position, source.length, oldest[source.slot]):
            positions[source.slot] = position
    best = max(positions)
    return [Resume(slot, best) for slot, position in enumerate(positions) if position == best]
