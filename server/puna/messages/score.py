"""What the front asks of a model's worker in order to score a text, and the sums that it hears
back.
"""

from dataclasses import dataclass
from pathlib import Path

from puna.messages.generate import Adapter

SCORING_CELLS = 2048  # short chunks lie side by side in this many, as in llama-perplexity
PACKED_BYTES = 2  # of each logit in a reference


@dataclass(frozen=True, slots=True)
class ReferenceLogits:
    """A scratch file of one model's predictions, which others are compared with."""

    path: Path
    first_chunk: int
    is_own: bool  # to be written, not read


@dataclass(frozen=True, slots=True)
class ScoringTask:
    tokens: Path  # of 32-bit ids
    length: int  # of a chunk, which is read with nothing before it
    chunks: range
    edges: tuple[int, ...]  # each chunk gets a `Score` for the positions between two of these
    reference: ReferenceLogits | None = None


@dataclass(slots=True)
class Score:
    """Sums over consecutive positions of a chunk, each of which predicts the token after it."""

    chunk: int
    start: int
    count: int = 0
    loss: float = 0  # in nats
    squared_loss: float = 0
    broken_at: int | None = None  # the first position whose logits are not finite
    compared: int = 0  # positions that the reference has too
    divergence: float = 0
    agreements: int = 0
    seconds: float = 0  # that llama.cpp took for these, and for the unscored ones before them


@dataclass(frozen=True, slots=True)
class ScoredBatch:
    scores: tuple[Score, ...]  # those that it completed
    tokens_read: int  # from the start of the text


@dataclass(frozen=True, slots=True)
class WriteTokens:
    """Answered with `Written`. The vocabulary is enough for this one."""

    text: str
    path: Path
    most: int | None


@dataclass(frozen=True, slots=True)
class Written:
    count: int
    digest: str


@dataclass(frozen=True, slots=True)
class ScoringRequest:
    key: int  # the same in all that is about one assignment


@dataclass(frozen=True, slots=True)
class StartScoring(ScoringRequest):
    assignment: ScoringTask
    adapters: tuple[Adapter, ...]
    threads: int  # 0 for the usual number


@dataclass(frozen=True, slots=True)
class ScoreBatch(ScoringRequest):
    """Answered with a `Batch`, or with None if it was interrupted."""


@dataclass(frozen=True, slots=True)
class Interrupt(ScoringRequest):
    """Give up the batch that is being computed, if that is possible. Not answered."""


@dataclass(frozen=True, slots=True)
class EndScoring(ScoringRequest):
    """Not answered."""
