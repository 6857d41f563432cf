"""In which order several models score a text.

A divergence needs all of the first model's logits, which are gigabytes for a whole text. So models
that are compared take turns at a few chunks, and only those chunks' logits are kept, on disk. The
models never have to fit in memory together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from puna.scores import PACKED_BYTES, ReferenceLogits

_MOST_REFERENCE_BYTES = 2 * 2**30
_ROUND_STEP = 4  # chunks of the usual length that share a batch


@dataclass(frozen=True, slots=True)
class Turn:
    model: int  # its index
    chunks: range
    reference: ReferenceLogits | None = None


def round_length(logits_per_chunk: int, free_disk: int) -> int:
    """How many chunks' logits to keep at once."""
    room = min(_MOST_REFERENCE_BYTES, free_disk // 2)
    chunks = max(1, room // max(1, logits_per_chunk * PACKED_BYTES))
    return chunks // _ROUND_STEP * _ROUND_STEP or chunks


def plan_turns(
    left: Sequence[range], compared: Sequence[int], path: Path, round_chunks: int
) -> Iterator[Turn]:
    """`left` is each model's unscored chunks, and `compared` lists those with a divergence."""
    in_rounds = (0, *compared) if compared else ()
    if in_rounds:
        # After an interruption, the first model reads again what the others still need.
        resume_at, end = min(left[model].start for model in in_rounds), left[0].stop
        for start in range(resume_at, end, round_chunks):
            stop = min(start + round_chunks, end)
            yield Turn(0, range(start, stop), ReferenceLogits(path, start, is_own=True))
            for model in compared:
                chunks = range(max(start, left[model].start), stop)
                yield Turn(model, chunks, ReferenceLogits(path, start, is_own=False))
    yield from (Turn(model, own) for model, own in enumerate(left) if model not in in_rounds)
