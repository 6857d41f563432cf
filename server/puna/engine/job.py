"""A request as the scheduler sees it: its tokens, and the rules for computing and reusing them."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field

from puna.engine.speculation.draft import Draft
from puna.messages.generate import Adapter, CacheSource, CacheUse

# If reuse could end at any token, the cached count would give away another's prompt one guess at a
# time. So it ends only at a multiple of this, or after a whole message, image or prompt.
REUSE_STEP = 32


@dataclass(eq=False, slots=True)
class Span:
    """The part of a prompt that one image tile takes. It is reused whole, or not at all."""

    start: int
    end: int
    is_causal: bool = True  # A tile that is not causal must be computed in one batch.
    is_encoded: bool = False


@dataclass(eq=False, slots=True)
class Job:
    id: int
    tokens: list[int]  # These are the prompt, followed by the reply so far.
    chunk_limit: int
    cache_use: CacheUse = "all"
    # Chats grow and branch at the ends of their messages.
    turn_ends: list[int] = field(default_factory=list)
    is_warmup: bool = False  # Such a prompt is computed only to be saved.
    scores_prompt: bool = False  # Such a job needs logits for every prompt token.
    adapters: tuple[Adapter, ...] = ()  # Only jobs with equal adapters share cells or batches.
    owner: str | None = ""  # Only jobs of one owner share a prefix. Warmed text has none.
    tools_end: int = 0  # An agent's chats branch here, where its tool definitions end.
    spans: list[Span] = field(default_factory=list)
    public_length: int = 0  # This many of its first tokens are warmed text, which all may reuse.
    # A match may end exactly at the end of this prompt, or of an earlier one that it extends.
    prompt_ends: set[int] = field(default_factory=set)
    prompt_length: int = field(init=False)
    cached: int = 0  # This many prompt tokens were reused.
    source: CacheSource = "a slot"  # This is the slowest tier that any cached token came from.
    is_isolated: bool = False  # After a NaN, a job runs with the KV cache to itself.
    is_restoring: bool = False  # Its slot is being filled from snapshots.
    # A batch must end at each of these positions, so that the state there can be saved. The value
    # is true for a checkpoint that other chats share, which this chat's next turn must not replace.
    checkpoints: dict[int, bool] = field(default_factory=dict)
    draft: Draft = field(default_factory=Draft)
    guess_limit: int | None = 0  # It caps a draft model's or MTP heads' part of a draft.
    left: int = 0  # The reply may go on for this many tokens, as of its latest draft.
    ended_at: float = math.inf  # What it leaves in its slot expires from this time on.
    drafted: int = 0
    accepted: int = 0

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.prompt_ends.add(self.prompt_length)
        if self.is_warmup:
            self.owner, self.public_length = None, self.prompt_length

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_ephemeral(self) -> bool:
        """Whether what it computes must be neither saved nor shared."""
        return self.cache_use != "all"

    @property
    def may_reuse(self) -> bool:
        return self.cache_use != "off" and not (self.is_isolated or self.scores_prompt)

    def next_span(self, position: int) -> Span | None:
        """The span that contains `position`, or else the first one after it."""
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
