"""Cuts the tokens that the running jobs have yet to compute into one step's batches."""

from dataclasses import dataclass

from puna.engine.costs import Costs
from puna.engine.drafts import best_length
from puna.engine.job import Job
from puna.engine.ledger import Holding

# The narrowest batch that gets the CPU's fast attention kernel. Prompts are read in chunks of this
# size while other jobs wait for their next token.
SHORT_CHUNK = 64


@dataclass(frozen=True, slots=True)
class Run:
    """Consecutive tokens of one job, to be computed in one call."""

    job: Job
    slot: int
    position: int
    tokens: list[int]
    outputs: int  # how many of the last tokens need logits; all but the first of those are guesses


class Batcher:
    def __init__(self, *, batch_size: int, most_outputs: int, costs: Costs) -> None:
        self._batch_size = batch_size
        self._most_outputs = most_outputs
        self._costs = costs
        self._shortest_first = False

    def batches(self, ready: list[Holding], spare_cells: int) -> list[list[Run]]:
        """Next tokens first, then prompt chunks. A batch of mixed widths is many times slower."""
        writers = [holding for holding in ready if _pending(holding) == 1]
        readers = [holding for holding in ready if _pending(holding) > 1]
        batches = [self._next_tokens(writers, spare_cells)] if writers else []
        if readers:
            is_anyone_waiting = any(holding.job.generated for holding in writers)
            budget = min(SHORT_CHUNK, self._batch_size) if is_anyone_waiting else self._batch_size
            by_width: dict[int, list[Run]] = {}
            for run in self._chunks(readers, budget):
                by_width.setdefault(len(run.tokens), []).append(run)
            batches += by_width.values()
        return batches

    def _next_tokens(self, writers: list[Holding], spare_cells: int) -> list[Run]:
        count = len(writers)
        most = min(spare_cells // count, self._most_outputs // count - 1)
        drafts = [holding.job.draft for holding in writers]
        guesses = best_length(drafts, self._costs.token_cost, most)
        return [
            Run(job, slot, length, [job.tokens[-1], *job.draft.padded(guesses)], 1 + guesses)
            for slot, job, length, _ in writers
        ]

    def _chunks(self, readers: list[Holding], budget: int) -> list[Run]:
        # Steps alternate between the oldest prompt and the shortest, so that a question does not
        # wait for a book to be read, and a stream of questions cannot starve the book.
        self._shortest_first = not self._shortest_first
        if self._shortest_first:
            readers = sorted(readers, key=_pending)
        runs: list[Run] = []
        for slot, job, start, _ in readers:
            stop = min((end for end in job.checkpoints if end > start), default=len(job.tokens))
            reach = stop - start
            width = min(reach, job.chunk_limit, budget)
            if width < reach and runs:
                continue  # a sliver would cost a call of its own and finish nothing
            if 0 < reach - width < SHORT_CHUNK <= reach - SHORT_CHUNK:
                width = reach - SHORT_CHUNK  # so that the last chunk is a fast one too
            end = start + width
            runs.append(Run(job, slot, start, job.tokens[start:end], int(end == len(job.tokens))))
            budget -= width
        return runs


def _pending(holding: Holding) -> int:
    return len(holding.job.tokens) - holding.length
