"""Speculative decoding: proposes a reply's next tokens, and decides how many to verify."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate

MAX_DRAFT = 31
# A step of more than one token costs this much extra, besides each token's own cost.
_COST_OF_WIDTH = 0.2

# Matches are classed by their length. Each class has a prior chance that the match continues.
_CLASS_LENGTHS = (2, 3, 4, 6, 10, 20)
_PRIOR_CHANCES = (0.25, 0.4, 0.55, 0.75, 0.88, 0.95)
_PRIOR_WEIGHT = 3
_DECAY = 0.97  # Each new observation scales the earlier evidence by this.
_MAX_NGRAM = 32


@dataclass(frozen=True, slots=True)
class Draft:
    tokens: list[int] = field(default_factory=list)
    # Each is the chance that the draft is right up to that token.
    chances: list[float] = field(default_factory=list)
    room: int = 0  # At most this many tokens may be tried, padding included.

    def after(self, known: list[int]) -> "Draft":
        """The same draft, after tokens that are certain."""
        chances = [1.0] * len(known) + self.chances
        return Draft(known + self.tokens, chances, len(known) + self.room)

    def padded(self, length: int) -> list[int]:
        """Any token will do as padding, because a wrong one is only rejected."""
        return (self.tokens + [0] * length)[:length]


class NgramProposer:
    """Proposes what followed the longest earlier match of the latest tokens.

    Its prediction is scored against every token, drafted or not. So it costs no computing to find
    out that drafts have begun or ceased to pay.
    """

    def __init__(self, tokens: list[int]) -> None:
        # Each token is stored as a character, so that searching runs in C and needs no index.
        self._text = "".join(map(chr, tokens))
        self._hits = [0.0] * len(_CLASS_LENGTHS)
        self._tries = [0.0] * len(_CLASS_LENGTHS)
        self._next = self._length = 0  # The match has `_length` tokens, and continues at `_next`.
        self._search()

    def observe(self, token: int) -> None:
        self._text += chr(token)
        is_hit = self._length and self._text[self._next] == self._text[-1]
        if self._length:
            kind = _class_of(self._length)
            self._hits[kind] = self._hits[kind] * _DECAY + is_hit
            self._tries[kind] = self._tries[kind] * _DECAY + 1
        if is_hit:
            self._next, self._length = self._next + 1, self._length + 1
        else:
            self._search()

    def propose(self, room: int, limit: int = MAX_DRAFT) -> Draft:
        """Past `limit` tokens a draft is padded, so that one request's cap binds no other."""
        if not self._length:
            return Draft(room=room)
        count = min(room, limit)
        ahead = self._text[self._next : self._next + count]
        ahead = (ahead * count)[:count]  # A match that reaches the end of the text is a loop.
        steps = (self._chance(self._length + index) for index in range(count))
        return Draft(list(map(ord, ahead)), list(accumulate(steps, lambda a, b: a * b)), room)

    def _chance(self, length: int) -> float:
        kind = _class_of(length)
        hits = self._hits[kind] + _PRIOR_WEIGHT * _PRIOR_CHANCES[kind]
        return hits / (self._tries[kind] + _PRIOR_WEIGHT)

    def _search(self) -> None:
        text, length = self._text, _CLASS_LENGTHS[0]
        end, self._length = len(text) - 1, 0
        while length <= _MAX_NGRAM and (start := text.rfind(text[-length:], 0, end)) >= 0:
            end = self._next = start + length  # A longer match cannot end later.
            self._length = length
            length += 1


def _class_of(length: int) -> int:
    return bisect_right(_CLASS_LENGTHS, length) - 1


def best_draft_length(drafts: list[Draft], token_cost: float, limit: int) -> int:
    """How many draft tokens to verify for each job of a batch, which must all have one width.

    It maximises the geometric mean of their speeds, so none gains at a larger cost to the others.
    `token_cost` is what one more token adds to a step, as a share of a one-token step.
    """
    count = len(drafts)

    def log_cost(width: int) -> float:
        extra = count * width - 1
        return count * math.log(1 + token_cost * extra + (_COST_OF_WIDTH if extra else 0))

    gains, scores = [1.0] * count, [-log_cost(1)]
    for length in range(1, min(limit, *(draft.room for draft in drafts)) + 1):
        for index, draft in enumerate(drafts):
            gains[index] += draft.chances[length - 1] if length <= len(draft.chances) else 0
        scores.append(sum(map(math.log, gains)) - log_cost(1 + length))
        if length > 1 and scores[-1] <= scores[-2]:
            break  # The chances only fall from here on.
    return scores.index(max(scores))
