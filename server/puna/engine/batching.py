"""Cuts the tokens that the running jobs have yet to compute into one step's batches."""

from dataclasses import dataclass

from puna.engine.job import Job
from puna.engine.kv_slots import SlotContents, common_prefix
from puna.engine.speculative import StepCosts, best_draft_length
from puna.messages.generate import Adapter

# The narrowest batch that gets the CPU's fast attention kernel. Prompts are read in chunks of this
# size while other jobs wait for their next token.
SHORT_CHUNK = 64
# Changing adapters makes llama.cpp plan its work anew, so each keeps its turn for this many tokens.
_ADAPTER_TURN = 8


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
    def __init__(self, *, batch_size: int, most_outputs: int, costs: StepCosts) -> None:
        self._batch_size = batch_size
        self._most_outputs = most_outputs
        self._costs = costs
        self._shortest_first = False
        self._turns: list[tuple[Adapter, ...]] = []  # the first has this step
        self._turn_left = 0

    def batches(self, ready: list[SlotContents], spare_cells: int) -> list[list[Run]]:
        """Next tokens first, then prompt chunks. A batch of mixed widths is many times slower."""
        is_anyone_waiting = any(each.job.generated and _is_decoding(each) for each in ready)
        ready = self._in_turn(
            [slot_contents for slot_contents in ready if not _awaits_image(slot_contents)]
        )
        decoding = [slot_contents for slot_contents in ready if _is_decoding(slot_contents)]
        prefilling = [slot_contents for slot_contents in ready if not _is_decoding(slot_contents)]
        batches = [self._decode_runs(decoding, spare_cells)] if decoding else []
        if prefilling:
            budget = min(SHORT_CHUNK, self._batch_size) if is_anyone_waiting else self._batch_size
            by_width: dict[int, list[Run]] = {}
            for run in self._prefill_runs(prefilling, budget):
                # The one may have all that a batch can give, and the other has no tokens in it.
                if run.outputs > 1 or run.job.span_at(run.position):
                    batches.append([run])
                else:
                    by_width.setdefault(len(run.tokens), []).append(run)
            batches += by_width.values()
        self._turn_left -= sum(len(batch[0].tokens) for batch in batches)
        return batches

    def _in_turn(self, ready: list[SlotContents]) -> list[SlotContents]:
        """Those with the adapters whose turn it is, as llama.cpp applies one set to all."""
        present = dict.fromkeys(slot_contents.job.adapters for slot_contents in ready)
        turns = [each for each in dict.fromkeys([*self._turns, *present]) if each in present]
        if turns[:1] != self._turns[:1]:
            self._turn_left = _ADAPTER_TURN
        elif self._turn_left <= 0:
            turns, self._turn_left = turns[1:] + turns[:1], _ADAPTER_TURN
        self._turns = turns
        return [slot_contents for slot_contents in ready if slot_contents.job.adapters == turns[0]]

    def _decode_runs(self, decoding: list[SlotContents], spare_cells: int) -> list[Run]:
        """Each job's latest token, then those that its grammar forced, then guesses."""
        count = len(decoding)
        drafts = [job.draft.after(job.tokens[length + 1 :]) for _, job, length, _ in decoding]
        certain = min(map(_pending, decoding)) - 1
        most = certain + min(spare_cells // count, self._most_outputs // count - 1)
        extra = max(certain, best_draft_length(drafts, self._costs.token_cost, most))
        extra = min(extra, self._batch_size // count - 1)
        runs = []
        for (slot, job, length, _), draft in zip(decoding, drafts, strict=True):
            outputs = max(0, length + extra + 2 - len(job.tokens))
            runs.append(Run(job, slot, length, [job.tokens[length], *draft.padded(extra)], outputs))
        return runs

    def _prefill_runs(self, prefilling: list[SlotContents], budget: int) -> list[Run]:
        # Steps alternate between the oldest prompt and the shortest, so that a question does not
        # wait for a book to be read, and a stream of questions cannot starve the book.
        self._shortest_first = not self._shortest_first
        if self._shortest_first:
            prefilling = sorted(prefilling, key=_pending)
        runs: list[Run] = []
        for slot, job, start, _ in prefilling:
            reach = _next_stop(job, start) - start
            is_scored = job.scores_prompt and start < job.prompt_length
            width = min(reach, job.chunk_limit, budget, self._most_outputs if is_scored else reach)
            if width < reach and runs:
                continue  # a sliver would cost a call of its own and finish nothing
            if (span := job.span_at(start)) and not span.is_causal:
                width = reach
            elif 0 < reach - width < SHORT_CHUNK <= reach - SHORT_CHUNK and not is_scored:
                width = reach - SHORT_CHUNK  # so that the last chunk is a fast one too
            end = start + width
            outputs = width if is_scored else int(end == len(job.tokens))
            runs.append(Run(job, slot, start, job.tokens[start:end], outputs))
            budget -= width
        return runs


def _is_decoding(slot_contents: SlotContents) -> bool:
    """A job with more to compute than a short chunk is catching up, or has a long text forced."""
    if slot_contents.job.span_at(slot_contents.length):
        return False
    is_past_prompt = slot_contents.length >= slot_contents.job.prompt_length
    return _pending(slot_contents) <= (SHORT_CHUNK if is_past_prompt else 1)


def _awaits_image(slot_contents: SlotContents) -> bool:
    span = slot_contents.job.span_at(slot_contents.length)
    return bool(span and not span.is_encoded)


def _next_stop(job: Job, start: int) -> int:
    """A run ends at a checkpoint, and is either text or a part of one tile."""
    span = job.next_span(start)
    stops = [*job.checkpoints, *((span.start, span.end) if span else ())]
    return min((stop for stop in stops if stop > start), default=len(job.tokens))


def _pending(slot_contents: SlotContents) -> int:
    return len(slot_contents.job.tokens) - slot_contents.length
