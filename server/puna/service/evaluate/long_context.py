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
from puna.service.evaluate.results import Estimate, Eta, EvalProgress, is_sound

_FILLER_PARTS = (
    ("On Monday", "At dawn", "That evening", "After lunch", "In the spring", "The next day"),
    ("the baker", "a young teacher", "the old captain", "my neighbour", "the doctor", "a farmer"),
    ("carried", "found", "sold", "painted", "repaired", "borrowed", "left", "opened"),
    ("a wooden box", "the blue bicycle", "two baskets", "a heavy book", "the broken clock"),
    ("near the river", "at the market", "behind the school", "in the garden", "by the station"),
    ("and went home.", "before it rained.", "while the children slept.", "and told nobody."),
)

_MOST_BANDS = 16
_NARROWEST_BAND = 128
_SHORTEST, _LONGEST = 4, 2**24
_BREAKDOWN = 2  # times the perplexity of the bands before
_STANDARD_ERRORS = 3


# Plain English of any length, as hard to predict at its end as near its start. A text that repeated
# itself would be copied, and a real one has easy and hard parts. In this one, a rise in perplexity
# is the model's doing.
def filler(words: int) -> str:
    """At least this many words, and the same ones every time."""
    dice = random.Random(0)
    sentences = (
        " ".join(map(dice.choice, _FILLER_PARTS)) for _ in range(words // len(_FILLER_PARTS) + 1)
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
    """The report comes last."""
    subject = await evaluator.subject(name, options, None)
    length = _length_to_run(subject, await evaluator.load(subject))
    edges = _edges(length)
    scores: list[Score] = []
    with evaluator.scratch() as scratch:
        text, tokens = await asyncio.to_thread(filler, length), scratch / "tokens"
        await evaluator.write_tokens(subject, WriteTokens(text, tokens, length))
        assignment, pace = ScoringTask(tokens, length, range(1), edges), Eta(0, length)
        yield EvalProgress(subject.model.name, 0, length, None, None, None)
        async with aclosing(evaluator.score(subject, assignment)) as batches:
            async for batch in batches:
                scores += batch.scores
                if not all(map(is_sound, batch.scores)):
                    break  # a NaN in the KV cache spoils all that follows
                latest, read = Estimate.of(scores[-1:]), batch.tokens_read
                figures = latest.perplexity, latest.standard_error
                yield EvalProgress(
                    subject.model.name, read, length, pace.seconds_left(read), *figures
                )
    ends = (*edges[1:-1], length)
    bands = [
        Band(score.start, end, Estimate.of([score]).perplexity)
        for score, end in zip(scores, ends, strict=False)
    ]
    breaks_at, findings = find_breakdown(scores)
    yield LongReport(subject.model.name, length, bands, breaks_at, findings, subject.warnings)


def find_breakdown(scores: Sequence[Score]) -> tuple[int | None, list[Finding]]:
    """The first position from which the model is not to be trusted, and what goes wrong."""
    positions, findings = [], []
    sound = [score for score in scores if is_sound(score)]
    if rise := _first_rise(sound):
        score, before = rise
        text = (
            f"The perplexity breaks down from position {score.start}: it is "
            f"{math.exp(score.loss / score.count):.4g} there, and was {before:.4g} before."
        )
        fix = f"set PARAMETER num_ctx {score.start}, or try rope_scaling yarn with a scale to match"
        positions.append(score.start)
        findings.append(Finding(True, text, "PARAMETER num_ctx", fix))
    if broken := next((score for score in scores if not is_sound(score)), None):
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


def _length_to_run(subject: EvaluatedModel, room: ContextLimits) -> int:
    length = min(room)
    if length < room.usable:
        subject.warn(f"Memory allows a check of only {length} of {room.usable} tokens.")
    if not _SHORTEST <= length <= _LONGEST:
        raise BadRequestError(
            f"a context of {length} tokens cannot be checked; "
            f"set num_ctx from {_SHORTEST} to {_LONGEST}"
        )
    return length


def _edges(length: int) -> tuple[int, ...]:
    bands = min(max(1, length // _NARROWEST_BAND), _MOST_BANDS)
    return (*(index * length // bands for index in range(bands)), length - 1)
