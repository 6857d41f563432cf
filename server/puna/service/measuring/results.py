"""What a perplexity run found for one model, with the chunks that deserve a look."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from puna.scores import Score
from puna.service.measuring.estimates import Estimate, find_jumps, is_sound, mean_losses
from puna.service.measuring.measurer import EvaluatedModel

_MOST_NAMED = 8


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
    subject: EvaluatedModel,
    scores: Sequence[Score],
    first: Sequence[Score],
    length: int,
    resumed: int,
) -> PerplexityResult:
    """`first` has the first model's scores of the same tokens, or nothing."""
    estimate, losses = Estimate.of(scores), mean_losses(scores)
    broken = [score for score in scores if not is_sound(score)]
    jumps = _jumps(losses, mean_losses(first))
    warnings = list(subject.warnings)
    if broken:
        warnings.append(
            f"The model's logits are not finite in {len(broken)} of {len(scores)} chunks, which "
            f"its figures leave out: {_listed([_place(score) for score in broken])}."
        )
    if jumps:
        warnings.append(f"The perplexity jumps in {_listed(list(jumps.values()))}.")
    return PerplexityResult(
        subject.model.name,
        subject.model.stored.size,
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
    """Words for each. Against the first model, a jump shows even in a text of uneven difficulty."""

    def words(chunk: int, rival: str, loss: float) -> str:
        return f"chunk {chunk + 1} ({math.exp(losses[chunk]):.4g}, {rival} {math.exp(loss):.4g})"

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
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more
