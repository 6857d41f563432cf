"""What the front asks of a model's worker in order to score a text."""

from dataclasses import dataclass
from pathlib import Path

from puna.scores import ScoringTask
from puna.types import Adapter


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
