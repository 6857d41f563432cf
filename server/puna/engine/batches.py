"""Cuts the tokens that the running jobs have yet to compute into one step's batches."""

from dataclasses import dataclass

from puna.engine.costs import Costs
from puna.engine.drafts import best_length
from puna.engine.job import Job
from puna.engine.ledger import Holding, common_prefix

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
    outputs: int  # how many of the last tokens need logits

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    @property
    def agreed_end(self) -> int:
        """Up to where its tokens are the job's."""
        return self.position + common_prefix(self.tokens, self.job.tokens[self.position : self.end])


class Batcher:
    def __init__(self, *, batch_size: int, most_outputs: int, costs: Costs) -> None:
        self._batch_size = batch_size
        self._most_outputs = most_outputs
        self._costs = costs
        self._shortest_first = False

    def batches(self, ready: list[Holding], spare_cells: int) -> list[list[Run]]:
        """Next tokens first, then prompt chunks. A batch of mixed widths is many times slower."""
        writers = [holding for holding in ready if _is_writing(holding)]
        readers = [holding for holding in ready if not _is_writing(holding)]
        batches = [self._next_tokens(writers, spare_cells)] if writers else []
        if readers:
            is_anyone_waiting = any(holding.job.generated for holding in writers)
            budget = min(SHORT_CHUNK, self._batch_size) if is_anyone_waiting else self._batch_size
            by_width: dict[int, list[Run]] = {}
            for run in self._chunks(readers, budget):
                if run.outputs > 1:  # it may have all that a batch can give
                    batches.append([run])
                else:
                    by_width.setdefault(len(run.tokens), []).append(run)
            batches += by_width.values()
        return batches

    def _next_tokens(self, writers: list[Holding], spare_cells: int) -> list[Run]:
        """Each job's latest token, then those that its grammar forced, then guesses."""
        count = len(writers)
        drafts = [job.draft.after(job.tokens[length + 1 :]) for _, job, length, _ in writers]
        certain = min(map(_pending, writers)) - 1
        most = certain + min(spare_cells // count, self._most_outputs // count - 1)
        extra = max(certain, best_length(drafts, self._costs.token_cost, most))
        extra = min(extra, self._batch_size // count - 1)
        runs = []
        for (slot, job, length, _), draft in zip(writers, drafts, strict=True):
            outputs = max(0, length + extra + 2 - len(job.tokens))
            runs.append(Run(job, slot, length, [job.tokens[length], *draft.padded(extra)], outputs))
        return runs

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
            is_scored = job.scores_prompt and start < job.prompt_length
            width = min(reach, job.chunk_limit, budget, self._most_outputs if is_scored else reach)
            if width < reach and runs:
                continue  # a sliver would cost a call of its own and finish nothing
            if 0 < reach - width < SHORT_CHUNK <= reach - SHORT_CHUNK and not is_scored:
                width = reach - SHORT_CHUNK  # so that the last chunk is a fast one too
            end = start + width
            outputs = width if is_scored else int(end == len(job.tokens))
            runs.append(Run(job, slot, start, job.tokens[start:end], outputs))
            budget -= width
        return runs


def _is_writing(holding: Holding) -> bool:
    """A job with more to compute than a short chunk is catching up, or has a long text forced."""
    is_past_prompt = holding.length >= holding.job.prompt_length
    return _pending(holding) <= (SHORT_CHUNK if is_past_prompt else 1)


def _pending(holding: Holding) -> int:
    return len(holding.job.tokens) - holding.length
