"""What every proposer gives: tokens, each with its chance of being right."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest
from operator import mul

MAX_DRAFT = 31

_PRIOR_WEIGHT = 3
_DECAY = 0.97  # Each new observation scales the earlier evidence by this.


@dataclass(frozen=True, slots=True)
class Draft:
    tokens: list[int] = field(default_factory=list)
    # Each is the chance that its token is right, if those before it are.
    chances: list[float] = field(default_factory=list)
    room: int = 0  # At most this many tokens may be tried, padding included.

    @property
    def survival(self) -> Iterable[float]:
        """The chance that the draft is right up to each token."""
        return accumulate(self.chances, mul)

    def after(self, known: list[int]) -> "Draft":
        """The same draft, after tokens that are certain, such as those that a grammar forced."""
        chances = [1.0] * len(known) + self.chances
        return Draft(known + self.tokens, chances, len(known) + self.room)

    def merged(self, other: "Draft") -> "Draft":
        """Two proposers that agree add to each other. Otherwise the more promising one wins."""
        short, long = sorted((self, other), key=lambda draft: len(draft.tokens))
        if long.tokens[: len(short.tokens)] != short.tokens:
            return max(self, other, key=lambda draft: sum(draft.survival))
        pairs = zip_longest(short.chances, long.chances, fillvalue=0.0)
        return Draft(long.tokens, list(map(max, pairs)), long.room)

    def padded(self, length: int) -> list[int]:
        """Any token will do as padding, because a wrong one is only rejected."""
        return (self.tokens + [0] * length)[:length]


class Acceptance:
    """Measures how often each class of a proposer's guesses has lately been right."""

    def __init__(self, priors: Sequence[float], weights: Sequence[float] = ()) -> None:
        """Each prior counts for as many observations as its weight."""
        self._priors, self._weights = priors, weights or [_PRIOR_WEIGHT] * len(priors)
        self._hits = [0.0] * len(priors)
        self._tries = [0.0] * len(priors)

    def record(self, kind: int, is_hit: bool) -> None:
        self._hits[kind] = self._hits[kind] * _DECAY + is_hit
        self._tries[kind] = self._tries[kind] * _DECAY + 1

    def chance(self, kind: int) -> float:
        hits = self._hits[kind] + self._weights[kind] * self._priors[kind]
        return hits / (self._tries[kind] + self._weights[kind])

    def chances(self) -> list[float]:
        return [self.chance(kind) for kind in range(len(self._priors))]
