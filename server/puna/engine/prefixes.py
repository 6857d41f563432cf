"""From which position can a prompt resume, and from which slot?"""

from dataclasses import dataclass

from puna.engine.job import Job
from puna.engine.ledger import SlotContents, common_prefix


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


def reusable(job: Job, slot_contents: SlotContents) -> int:
    """The length of the prefix that a job may take from a slot."""
    holder = slot_contents.job
    matched = common_prefix(job.tokens, holder.tokens)
    position = min(matched, holder.public_length)
    if holder.owner == job.owner:
        ends = (
            [*holder.prompt_ends, slot_contents.length]
            if slot_contents.is_idle
            else holder.prompt_ends
        )
        position = max(position, job.round_down(matched), *(end for end in ends if end <= matched))
    # Logits are not cached, so even a full match must compute its last token.
    return job.boundary(min(position, slot_contents.length, len(job.tokens) - 1))


def resume_points(
    job: Job, sources: list[SlotContents], rewind: Rewind, oldest: list[int]
) -> list[Resume]:
    """The slots that offer the longest prefix of the prompt, which may be empty."""
    positions = [0] * len(oldest)
    for source in sources:
        position = reusable(job, source)
        if rewind.allows(position, source.length, oldest[source.slot]):
            positions[source.slot] = position
    best = max(positions)
    return [Resume(slot, best) for slot, position in enumerate(positions) if position == best]
