"""The positions in a prompt from which a later one is likely to go on."""

from puna.engine.job import Job
from puna.snapshots.blocks import ANY_TOKEN

SHORTEST_CHECKPOINT = 64  # tokens that it must save, to be worth a copy of the state
_LONGEST_OPENER = 24  # tokens with which a template starts the reply


def last_message_end(job: Job) -> int:
    """The end of the last message. The next turn repeats all before it, but often not the rest."""
    last = job.prompt_length - 1
    if job.turn_ends and last - job.turn_ends[-1] <= _LONGEST_OPENER and not job.is_lasting:
        return min(job.turn_ends[-1], last)
    return last


def last_message_start(job: Job) -> int:
    """The start of the last message, which an edit goes back to. Nothing earlier is needed."""
    stem = last_message_end(job)
    return next((end for end in reversed(job.turn_ends) if end < stem), job.cached)


def next_token_of(job: Job, position: int) -> int:
    """A checkpoint before a prompt's last token serves only a match with the whole prompt.

    Otherwise the cached count would confirm a guess that is one token short.
    """
    is_open = position in (*job.prompt_ends, job.round_down(position))
    if is_open or position <= job.public_length or position + 1 not in job.prompt_ends:
        return ANY_TOKEN
    return job.tokens[position]


def checkpoints_for(job: Job, position: int, branch: int) -> dict[int, bool]:
    """For a job that resumes at `position`, and parts from all known sequences at `branch`."""
    stem = last_message_end(job)
    wanted = {last_message_start(job): False, stem: job.is_lasting}
    if job.turn_ends and job.turn_ends[0] < stem:
        wanted[job.turn_ends[0]] = True  # the system prompt
    if position + SHORTEST_CHECKPOINT <= branch < stem:
        wanted[branch] = True
    least = 1 if job.is_lasting else SHORTEST_CHECKPOINT
    possible = {job.boundary(end): is_lasting for end, is_lasting in wanted.items()}
    return {end: is_lasting for end, is_lasting in possible.items() if end >= max(position, least)}
