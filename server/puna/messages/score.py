"""What the front asks of a worker in order to score a text, and the sums that it hears back."""

from dataclasses import dataclass
from pathlib import Path

from puna.messages.base import Call
from puna.messages.generate import Adapter

SCORING_CELLS = 2048  # Short chunks share this many cells, as in llama-perplexity.
PACKED_BYTES = 2  # Each logit in a reference file takes this many.


@dataclass(frozen=True, slots=True)
class ReferenceLogits:
    """A scratch file of one model's predictions, which others are compared with."""

    path: Path
    first_chunk: int
    is_own: bool  # The model that owns the file writes it, and the others read it.


@dataclass(frozen=True, slots=True)
class ScoringTask:
    tokens: Path  # The file holds 32-bit ids.
    length: int  # Each chunk has this many tokens, and is computed with nothing before it.
    chunks: range
    edges: tuple[int, ...]  # A chunk gets a `Score` for the positions between each two of these.
    reference: ReferenceLogits | None = None


@dataclass(slots=True)
class Score:
    """Sums over consecutive positions of a chunk, each of which predicts the token after it."""

    chunk: int
    start: int
    count: int = 0
    loss: float = 0  # It is in nats.
    squared_loss: float = 0
    broken_at: int | None = None  # This is the first position whose logits are not finite.
    compared: int = 0  # This counts the positions that the reference has too.
    divergence: float = 0
    agreements: int = 0
    seconds: float = 0  # This is llama.cpp's time for these, and the unscored ones before them.


@dataclass(frozen=True, slots=True)
class ScoredBatch:
    scores: tuple[Score, ...]  # These are the scores that the batch completed.
    tokens_read: int  # It counts from the start of the text.


@dataclass(frozen=True, slots=True)
class Written:
    count: int
    digest: str


@dataclass(frozen=True, slots=True)
class WriteTokens(Call[Written]):
    """Tokenise a text into a file. A worker with only the vocabulary can do this."""

    text: str
    path: Path
    most: int | None


@dataclass(frozen=True, slots=True)
class ScoringRequest:
    key: int  # All the requests about one task have the same key.


@dataclass(frozen=True, slots=True)
class StartScoring(ScoringRequest, Call[None]):
    task: ScoringTask
    adapters: tuple[Adapter, ...]
    threads: int  # 0 means the usual number.


@dataclass(frozen=True, slots=True)
class ScoreBatch(ScoringRequest, Call[ScoredBatch | None]):
    """Compute the next batch. The answer is None if it was interrupted."""


@dataclass(frozen=True, slots=True)
class Interrupt(ScoringRequest):
    """Give up the batch that is being computed, if that is possible. There is no answer."""


@dataclass(frozen=True, slots=True)
class EndScoring(ScoringRequest):
    """Free the task's context. There is no answer."""
