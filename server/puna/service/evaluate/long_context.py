"""Runs a model to its full context, and finds where its logits or its perplexity break down."""

import asyncio
import math
import random
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from statistics import median
from typing import Any

from puna.errors import BadRequestError
from puna.messages.score import Score, ScoringTask, WriteTokens
from puna.service.evaluate.check import Finding
from puna.service.evaluate.evaluator import ContextLimits, EvaluatedModel, Evaluator
from puna.service.evaluate.results import Estimate, Eta, EvalProgress, is_finite

_FILLER_PARTS = (
    ("On Monday", "At dawn", "That evening", "After lunch", "In the spring", "The next day"),
    ("the baker", "a young teacher", "the old captain", "my neighbour", "the doctor", "a farmer"),
    ("carried", "found", "sold", "painted", "repaired", "borrowed", "left", "opened"),
    ("a wooden box", "the blue bicycle", "two baskets", "a heavy book", "the broken clock"),
    ("near the river", "at the market", "behind the school", "in the garden", "by the station"),
    ("and went home.", "before it rained.", "while the children slept.", "and told nobody."),
)

_MAX_BANDS = 16
_MIN_BAND = 128
_MIN_LENGTH, _MAX_LENGTH = 4, 2**24
_BREAKDOWN = 2  # A band breaks down at this many times the perplexity of the bands before it.
_STANDARD_ERRORS = 3


def filler(words: int) -> str:
    """Return at least this many words of plain English, the same every time.

    The text is as hard to predict at its end as near its start, so a rise in perplexity is the
    model's doing. A repeated text would be copied, and a real one has easy and hard parts.
    """
    rng = random.Random(0)
    sentences = (
        " ".join(map(rng.choice, _FILLER_PARTS)) for _ in range(words // len(_FILLER_PARTS) + 1)
    )
    return " ".join(sentences)


@dataclass(frozen=True, slots=True)
class Band:
    start: int
    end: int
    perplexity: float | None


@dataclass(frozen=True, slots=True)
class LongReport:
    model: str
    context: int
    bands: list[Band]
    breaks_at: int | None
    findings: list[Finding]
    warnings: list[str]


async def check_long(
    evaluator: Evaluator, name: str, options: Mapping[str, Any]
) -> AsyncGenerator[EvalProgress | LongReport]:
    """Yield progress, and then the report."""
    target = await evaluator.resolve(name, options, None)
    length = _length_to_run(target, await evaluator.load(target))
    name, edges = target.model.name, _edges(length)
    scores: list[Score] = []
    with evaluator.scratch() as scratch:
        text, tokens = await asyncio.to_thread(filler, length), scratch / "tokens"
        await evaluator.write_tokens(target, WriteTokens(text, tokens, length))
        task, eta = ScoringTask(tokens, length, range(1), edges), Eta(0, length)
        yield EvalProgress(name, 0, length, None, None, None)
        async with aclosing(evaluator.score(target, task)) as batches:
            async for batch in batches:
                scores += batch.scores
                if not all(map(is_finite, batch.scores)):
                    break  # A NaN in the KV cache spoils all that follows.
                latest, done = Estimate.of(scores[-1:]), batch.tokens_read
                figures = latest.perplexity, latest.standard_error
                yield EvalProgress(name, done, length, eta.seconds_left(done), *figures)
    ends = (*edges[1:-1], length)
    bands = [
        Band(score.start, end, Estimate.of([score]).perplexity)
        for score, end in zip(scores, ends, strict=False)
    ]
    breaks_at, findings = find_breakdown(scores)
    yield LongReport(name, length, bands, breaks_at, findings, target.warnings)


def find_breakdown(scores: Sequence[Score]) -> tuple[int | None, list[Finding]]:
    """Return the first position from which the model cannot be trusted, and what goes wrong."""
    positions, findings = [], []
    finite = [score for score in scores if is_finite(score)]
    if rise := _first_rise(finite):
        score, before = rise
        text = (
            f"The perplexity breaks down from position {score.start}: it is "
            f"{math.exp(score.loss / score.count):.4g} there, and was {before:.4g} before."
        )
        fix = f"set PARAMETER num_ctx {score.start}, or try rope_scaling yarn with a scale to match"
        positions.append(score.start)
        findings.append(Finding(True, text, "PARAMETER num_ctx", fix))
    if broken := next((score for score in scores if not is_finite(score)), None):
        position = broken.start if broken.broken_at is None else broken.broken_at
        text = f"The logits are not finite at position {position}."
        fix = "try other weights or another quantisation, or a num_ctx below that position"
        positions.append(position)
        findings.append(Finding(True, text, "FROM", fix))
    return min(positions, default=None), findings


def _first_rise(scores: Sequence[Score]) -> tuple[Score, float] | None:
    perplexities: list[float] = []
    for score in scores:
        estimate = Estimate.of([score])
        perplexity, error = estimate.perplexity or 1, estimate.standard_error or 0
        before = median(perplexities or [perplexity])
        rise = math.log(perplexity / before)
        if rise > max(math.log(_BREAKDOWN), _STANDARD_ERRORS * error / perplexity):
            return score, before
        perplexities.append(perplexity)
    return None


def _length_to_run(target: EvaluatedModel, limits: ContextLimits) -> int:
    length = min(limits)
    if length < limits.usable:
        target.warn(f"Memory allows a check of only {length} of {limits.usable} tokens.")
    if not _MIN_LENGTH <= length <= _MAX_LENGTH:
        raise BadRequestError(
            f"a context of {length} tokens cannot be checked; "
            f"set num_ctx from {_MIN_LENGTH} to {_MAX_LENGTH}"
        )
    return length


def _edges(length: int) -> tuple[int, ...]:
    bands = min(max(1, length // _MIN_BAND), _MAX_BANDS)
    return (*(index * length // bands for index in range(bands)), length - 1)
