"""A request as the scheduler sees it."""

from dataclasses import dataclass, field

from puna.engine.drafts import Draft
from puna.types import CacheSource, CacheUse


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
    prompt_length: int = field(init=False)
    cached: int = 0  # prompt tokens that it did not have to compute
    source: CacheSource = "a slot"  # the slowest that they came from
    alone: bool = False  # must have the cache to itself
    is_restoring: bool = False  # its slot is being filled from snapshots
    # Positions at which a batch must end, so that the state there can be kept. True for those that
    # other chats share, which outlast this one's next turn.
    checkpoints: dict[int, bool] = field(default_factory=dict)
    draft: Draft = field(default_factory=Draft)
    drafted: int = 0  # guesses that were computed
    accepted: int = 0  # those that were right

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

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

    def resumed(self, position: int, source: CacheSource) -> None:
        if not self.generated:
            self.cached, self.source = position, source
