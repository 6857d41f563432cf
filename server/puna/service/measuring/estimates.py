"""From sums of losses to the figures that people read, and to what stands out among them."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import median_low

from puna.scores import Score

_LARGEST_LOSS = math.log(sys.float_info.max) / 2  # so that a perplexity and its error are finite
_LEAST_JUMP = math.log(1.75)
_DEVIATIONS = 3
_DEVIATIONS_PER_MAD = 1.4826  # for a normal distribution


@dataclass(slots=True)
class Estimate:
    """Over all the scores that are sound. Each figure is None until there is one."""

    count: int = 0
    loss: float = 0
    squared_loss: float = 0
    compared: int = 0
    divergences: float = 0
    agreements: int = 0

    @classmethod
    def of(cls, scores: Iterable[Score]) -> "Estimate":
        estimate = cls()
        for score in scores:
            estimate.add(score)
        return estimate

    def add(self, score: Score) -> None:
        if is_sound(score):
            self.count += score.count
            self.loss += score.loss
            self.squared_loss += score.squared_loss
            self.compared += score.compared
            self.divergences += score.divergence
            self.agreements += score.agreements

    @property
    def perplexity(self) -> float | None:
        return math.exp(self.loss / self.count) if self.count else None

    @property
    def standard_error(self) -> float | None:
        """Of the perplexity, from the spread of the tokens' losses, as llama.cpp gives it."""
        if not self.count:
            return None
        mean = self.loss / self.count
        variance = max(0, self.squared_loss / self.count - mean**2)
        return math.exp(mean) * math.sqrt(variance / max(1, self.count - 1))

    @property
    def divergence(self) -> float | None:
        return max(0.0, self.divergences / self.compared) if self.compared else None

    @property
    def agreement(self) -> float | None:
        return self.agreements / self.compared if self.compared else None


def is_sound(score: Score) -> bool:
    return score.broken_at is None and score.loss < _LARGEST_LOSS * score.count


def mean_losses(scores: Iterable[Score]) -> dict[int, float]:
    """Of each sound chunk."""
    return {score.chunk: score.loss / score.count for score in scores if is_sound(score)}


def find_jumps(losses: Mapping[int, float]) -> tuple[list[int], float]:
    """The chunks far above the usual loss, the highest first, and that loss.

    Chunks of real text differ, so a jump must also be far outside their spread. Medians measure
    both, as the jumps themselves would raise a mean.
    """
    if not losses:
        return [], 0
    usual = median_low(losses.values())
    spread = _DEVIATIONS_PER_MAD * median_low(abs(loss - usual) for loss in losses.values())
    limit = usual + max(_LEAST_JUMP, _DEVIATIONS * spread)
    jumps = [chunk for chunk, loss in losses.items() if loss > limit]
    return sorted(jumps, key=lambda chunk: -losses[chunk]), usual
