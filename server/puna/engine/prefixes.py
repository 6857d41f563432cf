"""From which position can a prompt resume, and from which slot?"""

from dataclasses import dataclass

from puna.engine.job import Job
from puna.engine.ledger import Ledger, common_prefix


@dataclass(frozen=True, slots=True)
class Rewind:
    """How far a model can go back in a sequence that it has computed."""

    window: int = 0  # with a sliding window, only while that window's cells are still there
    recurrent: bool = False  # not at all

    @property
    def is_free(self) -> bool:
        return not (self.window or self.recurrent)

    def allows(self, position: int, length: int, oldest: int) -> bool:
        """Whether a sequence of `length` tokens, whole from `oldest`, can go on at `position`."""
        if position == length or self.is_free:
            return True
        return not self.recurrent and oldest <= max(0, position - self.window + 1)


@dataclass(frozen=True, slots=True)
class Resume:
    source: int
    position: int


def reusable(job: Job, held: list[int]) -> int:
    # Logits are not cached, so even a full match must compute its last token.
    return job.boundary(min(common_prefix(job.tokens, held), len(job.tokens) - 1))


def resume_points(
    job: Job, ledger: Ledger, rewind: Rewind, oldest: list[int], closed: set[int]
) -> list[Resume]:
    """The slots that offer the longest prefix of the prompt, which may be empty."""
    positions = []
    for slot, (held, first) in enumerate(zip(ledger.tokens, oldest, strict=True)):
        position = 0 if slot in closed else reusable(job, held)
        positions.append(position if rewind.allows(position, len(held), first) else 0)
    best = max(positions)
    return [Resume(slot, best) for slot, position in enumerate(positions) if position == best]
