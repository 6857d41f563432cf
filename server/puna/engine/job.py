"""A request as the scheduler sees it."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field

from puna.engine.speculative import Draft
from puna.messages.generate import Adapter, CacheSource, CacheUse

# If reuse could end at any token, the cached count would give away another's prompt one guess at a
# time. So it ends only at a multiple of this, or after a whole message, image or prompt.
REUSE_STEP = 32


@dataclass(eq=False, slots=True)
class Span:
    """The tokens of a prompt that are one tile of an image. It is reused whole, or not at all."""

    start: int
    end: int
    is_causal: bool = True  # else it must be computed in one batch too
    is_encoded: bool = False  # its embeddings are at hand


@dataclass(eq=False, slots=True)
class Job:
    id: int
    tokens: list[int]  # the prompt, then the reply so far
    chunk_limit: int
    cache_use: CacheUse = "all"
    # Where each finished turn of the prompt ends: the points at which chats grow and branch.
    turn_ends: list[int] = field(default_factory=list)
    is_lasting: bool = False  # the prompt is there only to be saved
    scores_prompt: bool = False  # every token of the prompt needs logits
    adapters: tuple[Adapter, ...] = ()  # it shares cells and batches only with jobs of the same
    owner: str | None = (
        ""  # Only jobs of one owner reuse each other's tokens. Warmed text has none.
    )
    spans: list[Span] = field(default_factory=list)
    public_length: int = 0  # This many of its first tokens are warmed text, which all may reuse.
    # Where its prompt ends, and the earlier prompts that it goes on from.
    prompt_ends: set[int] = field(default_factory=set)
    prompt_length: int = field(init=False)
    cached: int = 0  # prompt tokens that it did not have to compute
    source: CacheSource = "a slot"  # the slowest that they came from
    alone: bool = False  # must have the cache to itself
    is_restoring: bool = False  # its slot is being filled from snapshots
    # Positions at which a batch must end, so that the state there can be kept. True for those that
    # other chats share, which outlast this one's next turn.
    checkpoints: dict[int, bool] = field(default_factory=dict)
    draft: Draft = field(default_factory=Draft)
    ended_at: float = math.inf  # By the wall clock, for the expiry of what it leaves in its slot.
    drafted: int = 0  # guesses that were computed
    accepted: int = 0  # those that were right

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.prompt_ends.add(self.prompt_length)
        if self.is_lasting:
            self.owner, self.public_length = None, self.prompt_length

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_private(self) -> bool:
        """Whether nothing that it computes may be kept or shared."""
        return self.cache_use != "all"

    @property
    def may_reuse(self) -> bool:
        return self.cache_use != "off" and not (self.alone or self.scores_prompt)

    def next_span(self, position: int) -> Span | None:
        """The one that has the token at `position`, or else the first after it."""
        return next((span for span in self.spans if span.end > position), None)

    def span_at(self, position: int) -> Span | None:
        span = self.next_span(position)
        return span if span and span.start <= position else None

    def boundary(self, position: int) -> int:
        """The latest position up to this one that is not inside an image's tile."""
        span = self.span_at(position)
        return span.start if span else position

    def round_down(self, matched: int) -> int:
        """How much of a match with another request's tokens may show in the cached count."""
        turns = bisect_right(self.turn_ends, matched)
        return max(
            matched // REUSE_STEP * REUSE_STEP,
            self.turn_ends[turns - 1] if turns else 0,
            *(span.end for span in self.spans if span.end <= matched),
        )

    def inherit(self, source: "Job", length: int) -> None:
        """Take over what is known about the prefix that it shares with another job."""
        self.public_length = max(self.public_length, min(source.public_length, length))
        if source.owner == self.owner:
            self.prompt_ends |= {end for end in source.prompt_ends if end <= length}

    def resumed(self, position: int, source: CacheSource) -> None:
        if not self.generated:
            self.cached, self.source = position, source
