"""From sums of losses to the figures that people read, during a run and at its end."""

import math
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low

from puna.messages.score import Score
from puna.service.evaluate.evaluator import EvaluatedModel

_MAX_LOSS = math.log(sys.float_info.max) / 2  # Below this, a perplexity and its error are finite.
_MIN_JUMP = math.log(1.75)
_DEVIATIONS = 3
_DEVIATIONS_PER_MAD = 1.4826  # This ratio holds for a normal distribution.

_MAX_NAMED = 8


@dataclass(slots=True)
class Estimate:
    """Sums over the scores that are finite. Each figure is None until there is such a score."""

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
        if is_finite(score):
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
        """The perplexity's error, from the spread of the tokens' losses, as in llama.cpp."""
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


def is_finite(score: Score) -> bool:
    return score.broken_at is None and score.loss < _MAX_LOSS * score.count


def mean_losses(scores: Iterable[Score]) -> dict[int, float]:
    """Return the mean loss of each chunk whose score is finite."""
    return {score.chunk: score.loss / score.count for score in scores if is_finite(score)}


def find_jumps(losses: Mapping[int, float]) -> tuple[list[int], float]:
    """Return the chunks far above the usual loss, the highest first, and the usual loss.

    Chunks of real text differ, so a jump must also be far outside their spread. Medians measure
    both, as the jumps themselves would raise a mean.
    """
    if not losses:
        return [], 0
    usual = median_low(losses.values())
    spread = _DEVIATIONS_PER_MAD * median_low(abs(loss - usual) for loss in losses.values())
    limit = usual + max(_MIN_JUMP, _DEVIATIONS * spread)
    jumps = [chunk for chunk, loss in losses.items() if loss > limit]
    return sorted(jumps, key=lambda chunk: -losses[chunk]), usual


@dataclass(frozen=True, slots=True)
class EvalProgress:
    """Counts are of tokens, over all the models. The estimate is that of `model` so far."""

    model: str
    completed: int
    total: int
    seconds_left: float | None
    perplexity: float | None
    standard_error: float | None


class Eta:
    """Estimates the time left by the clock, which includes loads and pauses for other requests."""

    def __init__(self, completed: int, total: int) -> None:
        self.total = total
        self._at_first = completed
        self._started = time.monotonic()

    def seconds_left(self, completed: int) -> float | None:
        if completed <= self._at_first:
            return None
        seconds_each = (time.monotonic() - self._started) / (completed - self._at_first)
        return round(seconds_each * (self.total - completed), 1)


@dataclass(frozen=True, slots=True)
class PerplexityResult:
    """Chunks are numbered from 1, as llama.cpp prints them."""

    model: str
    size: int
    perplexity: float | None
    standard_error: float | None
    chunks: int
    resumed_chunks: int
    tokens_per_second: float
    kl_divergence: float | None
    top_token_agreement: float | None
    chunk_perplexities: list[float | None]
    jumps: list[int]
    not_finite: list[int]
    warnings: list[str]


def summarize(
    target: EvaluatedModel,
    scores: Sequence[Score],
    first: Sequence[Score],
    length: int,
    resumed: int,
) -> PerplexityResult:
    """`first` has the first model's scores of the same tokens, or nothing."""
    estimate, losses = Estimate.of(scores), mean_losses(scores)
    broken = [score for score in scores if not is_finite(score)]
    jumps = _jumps(losses, mean_losses(first))
    warnings = list(target.warnings)
    if broken:
        warnings.append(
            f"The model's logits are not finite in {len(broken)} of {len(scores)} chunks, which "
            f"its figures leave out: {_listed([_place(score) for score in broken])}."
        )
    if jumps:
        warnings.append(f"The perplexity jumps in {_listed(list(jumps.values()))}.")
    return PerplexityResult(
        target.model.name,
        target.model.stored.size,
        estimate.perplexity,
        estimate.standard_error,
        len(scores),
        resumed,
        len(scores) * length / sum(score.seconds for score in scores),
        estimate.divergence,
        estimate.agreement,
        [Estimate.of([score]).perplexity for score in scores],
        sorted(chunk + 1 for chunk in jumps),
        [score.chunk + 1 for score in broken],
        warnings,
    )


def _jumps(losses: dict[int, float], first: dict[int, float]) -> dict[int, str]:
    """Describe each jump. Against the first model, one shows even in a text of uneven ease."""

    def words(chunk: int, label: str, loss: float) -> str:
        return f"chunk {chunk + 1} ({math.exp(losses[chunk]):.4g}, {label} {math.exp(loss):.4g})"

    above_usual, usual = find_jumps(losses)
    gaps = {chunk: loss - first[chunk] for chunk, loss in losses.items() if chunk in first}
    jumps = {chunk: words(chunk, "where the usual is", usual) for chunk in above_usual}
    for chunk in find_jumps(gaps)[0]:
        jumps.setdefault(chunk, words(chunk, "where the first model has", first[chunk]))
    return jumps


def _place(score: Score) -> str:
    position = "" if score.broken_at is None else f" (from position {score.broken_at})"
    return f"chunk {score.chunk + 1}{position}"


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MAX_NAMED} more" if len(items) > _MAX_NAMED else ""
    return ", ".join(items[:_MAX_NAMED]) + more
