"""Speculative decoding: proposes a reply's next tokens from its own past, and decides from measured
costs how many are worth verifying.
"""

import math
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import median

_USUAL_TOKEN_COST = 0.3
# Above this nothing would be drafted, so no wide batch would come to correct a bad reading.
_HIGHEST_TOKEN_COST = 0.7
_WIDE = 8  # tokens
_SAMPLES = 15
_WORTH_CHANGING = math.log(1.25)

LONGEST_DRAFT = 31
# What a step costs once it has more than one token, besides each token's own cost.
_COST_OF_WIDTH = 0.2

# Matches fall in classes by their length. Each has a chance of going on, known before any evidence.
_CLASS_LENGTHS = (2, 3, 4, 6, 10, 20)
_PRIOR_CHANCES = (0.25, 0.4, 0.55, 0.75, 0.88, 0.95)
_PRIOR_WEIGHT = 3
_MEMORY = 0.97  # of the evidence so far, at each new piece
_LONGEST_SEARCH = 32


class StepCosts:
    def __init__(self) -> None:
        # What one more token adds to a step of one, which mostly pays for reading the weights. It
        # is near 0 on a GPU and near 1 on a slow CPU.
        self.token_cost = _USUAL_TOKEN_COST
        self.seconds_per_token = 1e-3  # of a prompt
        self._singles: deque[float] = deque(maxlen=_SAMPLES)
        self._wides: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)

    def record(self, tokens: int, seconds: float) -> None:
        if tokens == 1:
            self._singles.append(seconds)
        elif tokens >= _WIDE:
            self._wides.append((tokens, seconds))
            self.seconds_per_token = median(time / width for width, time in self._wides)
        if self._wides and len(self._singles) >= 3:
            step = median(self._singles)
            added = median((time - step) / (width - 1) for width, time in self._wides)
            cost = min(max(added / step, 0.02), _HIGHEST_TOKEN_COST)
            # Batch widths move logits a little, so noise must not change them from run to run.
            if abs(math.log(cost / self.token_cost)) > _WORTH_CHANGING:
                self.token_cost = cost


@dataclass(frozen=True, slots=True)
class Draft:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that all tokens up to each are right
    room: int = 0  # the most tokens that may be tried, guessed or not

    def after(self, known: list[int]) -> "Draft":
        """With tokens before it that are certain."""
        chances = [1.0] * len(known) + self.chances
        return Draft(known + self.tokens, chances, len(known) + self.room)

    def padded(self, length: int) -> list[int]:
        """Any token will do where there is no guess, as a wrong one is only thrown away."""
        return (self.tokens + [0] * length)[:length]


class NgramProposer:
    """Follows the longest earlier match of the latest tokens.

    Its guess is scored against every token, whether it was drafted or not. So finding out that
    drafts have stopped paying, or have begun to, costs no computing.
    """

    def __init__(self, tokens: list[int]) -> None:
        # A character for each token, so that searching runs in C and needs no index.
        self._text = "".join(map(chr, tokens))
        self._hits = [0.0] * len(_CLASS_LENGTHS)
        self._tries = [0.0] * len(_CLASS_LENGTHS)
        self._next = self._length = 0  # where the match goes on, and how long it is
        self._search()

    def observe(self, token: int) -> None:
        self._text += chr(token)
        is_hit = self._length and self._text[self._next] == self._text[-1]
        if self._length:
            kind = _class_of(self._length)
            self._hits[kind] = self._hits[kind] * _MEMORY + is_hit
            self._tries[kind] = self._tries[kind] * _MEMORY + 1
        if is_hit:
            self._next, self._length = self._next + 1, self._length + 1
        else:
            self._search()

    def propose(self, room: int, most: int = LONGEST_DRAFT) -> Draft:
        """Past `most` guesses a draft is padded, so that one request's cap binds no other."""
        if not self._length:
            return Draft(room=room)
        count = min(room, most)
        ahead = self._text[self._next : self._next + count]
        ahead = (ahead * count)[:count]  # a match that runs into the present is a loop
        steps = (self._chance(self._length + index) for index in range(count))
        return Draft(list(map(ord, ahead)), list(accumulate(steps, lambda a, b: a * b)), room)

    def _chance(self, length: int) -> float:
        kind = _class_of(length)
        hits = self._hits[kind] + _PRIOR_WEIGHT * _PRIOR_CHANCES[kind]
        return hits / (self._tries[kind] + _PRIOR_WEIGHT)

    def _search(self) -> None:
        text, length = self._text, _CLASS_LENGTHS[0]
        end, self._length = len(text) - 1, 0
        while length <= _LONGEST_SEARCH and (start := text.rfind(text[-length:], 0, end)) >= 0:
            end = self._next = start + length  # a longer match cannot end later
            self._length = length
            length += 1


def _class_of(length: int) -> int:
    return bisect_right(_CLASS_LENGTHS, length) - 1


def best_draft_length(drafts: list[Draft], token_cost: float, most: int) -> int:
    """How many tokens to try for each of a batch's jobs, which must all have one width.

    It maximises the geometric mean of their speeds, so none gains at a larger cost to the others.
    `token_cost` is what one more token adds to a step, as a share of a step of one.
    """
    count = len(drafts)

    def log_cost(width: int) -> float:
        extra = count * width - 1
        return count * math.log(1 + token_cost * extra + (_COST_OF_WIDTH if extra else 0))

    gains, scores = [1.0] * count, [-log_cost(1)]
    for length in range(1, min(most, *(draft.room for draft in drafts)) + 1):
        for index, draft in enumerate(drafts):
            gains[index] += draft.chances[length - 1] if length <= len(draft.chances) else 0
        scores.append(sum(map(math.log, gains)) - log_cost(1 + length))
        if length > 1 and scores[-1] <= scores[-2]:
            break  # chances only fall from here
    return scores.index(max(scores))
