"""Cuts the tokens that the running jobs have yet to compute into one step's batches."""

from dataclasses import dataclass

from puna.engine.costs import SHORT_CHUNK, StepCosts
from puna.engine.job import Job
from puna.engine.kv_slots import Rewind, SlotContents, common_prefix
from puna.engine.speculation.policy import Policy
from puna.messages.generate import Adapter

# Changing adapters makes llama.cpp rebuild its graph, so each set runs for this many tokens.
_ADAPTER_QUANTUM = 8
# A recurrent model's runs cannot be padded, so a reply that is further behind catches up apart.
_MAX_UNPADDED_LAG = 4


@dataclass(frozen=True, slots=True)
class Run:
    """Consecutive tokens of one job, to be computed in one call."""

    job: Job
    slot: int
    position: int
    tokens: list[int]
    outputs: int  # This many of the last tokens need logits.
    is_prefill: bool = False

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)

    @property
    def agreed_end(self) -> int:
        """The position at which the run's draft departs from the job's real tokens."""
        return self.position + common_prefix(self.tokens, self.job.tokens[self.position : self.end])


class Batcher:
    def __init__(
        self, *, batch_size: int, max_outputs: int, costs: StepCosts, rewind: Rewind
    ) -> None:
        self.policy = Policy(costs.widths, rewind)
        self._batch_size = batch_size
        self._max_outputs = max_outputs
        self._costs = costs
        self._shortest_first = False
        self._turns: list[tuple[Adapter, ...]] = []  # The first set of adapters runs in this step.
        self._turn_left = 0

    def batches(self, ready: list[SlotContents], spare_cells: int) -> list[list[Run]]:
        """Decode comes first, then prefill. Widths never mix, as that is many times slower."""
        is_anyone_waiting = any(each.job.generated and _is_decoding(each) for each in ready)
        ready = self._in_turn([contents for contents in ready if not _awaits_image(contents)])
        is_unpadded = self.policy.rewind.recurrent and len(ready) > 1
        lag = _MAX_UNPADDED_LAG if is_unpadded else SHORT_CHUNK
        decoding = [contents for contents in ready if _is_decoding(contents, lag)]
        prefilling = [contents for contents in ready if not _is_decoding(contents, lag)]
        batches = [self._decode_runs(decoding, spare_cells)] if decoding else []
        if prefilling:
            budget = min(self._costs.chunk_size(beside_decode=is_anyone_waiting), self._batch_size)
            by_width: dict[int, list[Run]] = {}
            for run in self._prefill_runs(prefilling, budget):
                # A scored run may need all of a batch's outputs, and an image's run is made of
                # embeddings and not tokens. So each gets a batch of its own.
                if run.outputs > 1 or run.job.span_at(run.position):
                    batches.append([run])
                else:
                    by_width.setdefault(len(run.tokens), []).append(run)
            batches += by_width.values()
        self._turn_left -= sum(len(batch[0].tokens) for batch in batches)
        return batches

    def _in_turn(self, ready: list[SlotContents]) -> list[SlotContents]:
        """The jobs whose adapters run in this step. llama.cpp applies one set to a whole batch."""
        present = dict.fromkeys(contents.job.adapters for contents in ready)
        turns = [each for each in dict.fromkeys([*self._turns, *present]) if each in present]
        if turns[:1] != self._turns[:1]:
            self._turn_left = _ADAPTER_QUANTUM
        elif self._turn_left <= 0:
            turns, self._turn_left = turns[1:] + turns[:1], _ADAPTER_QUANTUM
        self._turns = turns
        return [contents for contents in ready if contents.job.adapters == turns[0]]

    def _decode_runs(self, decoding: list[SlotContents], spare_cells: int) -> list[Run]:
        """Each run is a job's latest token, then any that its grammar forced, then its draft."""
        count = len(decoding)
        drafts = [job.draft.after(job.tokens[length + 1 :]) for _, job, length, _ in decoding]
        certain = min(map(_pending, decoding)) - 1
        limit = certain + min(spare_cells // count, self._max_outputs // count - 1)
        extra = self.policy.choose(drafts, limit, least=certain).length
        extra = min(extra, self._batch_size // count - 1)
        runs = []
        for (slot, job, length, _), draft in zip(decoding, drafts, strict=True):
            outputs = max(0, length + extra + 2 - len(job.tokens))
            runs.append(Run(job, slot, length, [job.tokens[length], *draft.padded(extra)], outputs))
        return runs

    def _prefill_runs(self, prefilling: list[SlotContents], budget: int) -> list[Run]:
        # Steps alternate between the oldest prompt and the shortest, so that a short prompt does
        # not wait for a long one, and a stream of short ones cannot starve the long one.
        self._shortest_first = not self._shortest_first
        if self._shortest_first:
            prefilling = sorted(prefilling, key=_pending)
        runs: list[Run] = []
        for slot, job, start, _ in prefilling:
            reach = _next_stop(job, start) - start
            is_scored = job.scores_prompt and start < job.prompt_length
            width = min(reach, job.chunk_limit, budget, self._max_outputs if is_scored else reach)
            if width < reach and runs:
                continue  # A partial chunk would cost a call of its own and finish nothing.
            if (span := job.span_at(start)) and not span.is_causal:
                width = reach
            elif 0 < reach - width < SHORT_CHUNK <= reach - SHORT_CHUNK and not is_scored:
                width = reach - SHORT_CHUNK  # The last chunk is then wide enough to be fast too.
            end = start + width
            outputs = width if is_scored else int(end == len(job.tokens))
            runs.append(Run(job, slot, start, job.tokens[start:end], outputs, is_prefill=True))
            budget -= width
        return runs


def _is_decoding(contents: SlotContents, lag: int = SHORT_CHUNK) -> bool:
    """A reply with more than `lag` tokens pending, as after a preemption, is treated as prefill."""
    if contents.job.span_at(contents.length):
        return False
    is_past_prompt = contents.length >= contents.job.prompt_length
    return _pending(contents) <= (lag if is_past_prompt else 1)


def _awaits_image(contents: SlotContents) -> bool:
    span = contents.job.span_at(contents.length)
    return bool(span and not span.is_encoded)


def _next_stop(job: Job, start: int) -> int:
    """A run ends at a checkpoint, and is either text or a part of one tile."""
    span = job.next_span(start)
    stops = [*job.checkpoints, *((span.start, span.end) if span else ())]
    return min((stop for stop in stops if stop > start), default=len(job.tokens))


def _pending(contents: SlotContents) -> int:
    return len(contents.job.tokens) - contents.length
