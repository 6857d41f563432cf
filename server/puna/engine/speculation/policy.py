"""Chooses how many draft tokens a step verifies, whichever proposers they came from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from puna.engine.costs import WidthCosts
from puna.engine.kv_slots import Rewind
from puna.engine.speculation.draft import Draft

_HOPELESS = 0.03  # No step is widened for a token that is less likely than this.


class Choice(NamedTuple):
    length: int
    speed: float  # Each reply expects this many tokens for one unit of `WidthCosts`.


@dataclass(frozen=True, slots=True)
class Policy:
    costs: WidthCosts
    rewind: Rewind

    def choose(
        self,
        drafts: list[Draft],
        limit: int,
        *,
        least: int = 0,
        overhead: Callable[[int], float] = lambda _: 0,
    ) -> Choice:
        """The length for a batch, whose jobs must all have one width.

        It maximises the geometric mean of their speeds, so none gains at a larger cost to the
        others. The first `least` tokens are certain. `overhead` is what drafting a length costs.
        """
        count, cost_of = len(drafts), self.costs.of
        limit = min(limit, *(draft.room for draft in drafts))
        if count > 1 and self.rewind.recurrent:  # Jobs that start over would fall out of step.
            limit = min(limit, self.rewind.kept_states)
        gains, alive = [1.0 + least] * count, [1.0] * count
        best = Choice(least, (1 + least) / (cost_of(count * (1 + least)) + overhead(least)))
        for length in range(least + 1, limit + 1):
            for index, draft in enumerate(drafts):
                alive[index] *= draft.chances[length - 1] if length <= len(draft.chances) else 0
                gains[index] += alive[index]
            if max(alive) < _HOPELESS:
                break
            cost = cost_of(count * (1 + length)) + overhead(length)
            if not self.rewind.can_take_back(length):
                # After a wrong guess, the next step computes the right ones again.
                cost += (1 - alive[0]) * max(0, cost_of(1 + round(gains[0])) - cost_of(1))
            if (speed := math.prod(gains) ** (1 / count) / cost) > best.speed:
                best = Choice(length, speed)
        return best
