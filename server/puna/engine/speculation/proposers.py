"""The proposers that compute their guesses: a draft model, and a model's MTP heads.

Their cache has a lane for each slot, with the start and the latest part of the slot's sequence. A
lane is brought up to date only when it is about to guess. So replies that get no drafts pay nothing
for it, and a prompt of any length that was restored costs one short read.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, field

from puna.engine.job import Job
from puna.engine.kv_slots import Rewind, SlotContents, common_prefix
from puna.llama.context import Context, Hidden
from puna.llama.draft_context import DraftContext, DraftRun, Guess

MAX_GUESSES = 12
_OPENING = 16  # Attention leans on a sequence's first tokens, so a lane always starts with them.
_MAX_UNREAD = 8  # More unread tokens than this get a batch of their own.
_KEPT_HIDDEN = 256


@dataclass(slots=True)
class _Lane:
    """It holds the first `opening` tokens of a job, and then those from `start` on."""

    opening: int = 0
    start: int = 0
    tokens: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.position(len(self.tokens))

    def position(self, index: int) -> int:
        """Where one of its tokens lies in the job."""
        return index if index < self.opening else index - self.opening + self.start

    def part_of(self, job: Job) -> list[int]:
        return job.tokens[: self.opening] + job.tokens[self.start :]


class ModelProposer(ABC):
    """Call `read`, and then `guesses`. Either raises PunaError if llama.cpp fails."""

    def __init__(self, context: DraftContext) -> None:
        self.context = context
        self._lanes = [_Lane() for _ in range(context.main.slots)]

    def can_guess(self, reply: SlotContents) -> bool:
        return True

    def note(self, slot: int, end: int, count: int, last_entry: int) -> None:  # noqa: B027
        """The main model has computed a slot up to `end`, with outputs for `count` tokens."""

    def trim(self, slot: int, length: int) -> None:
        """Forget what lies past the first `length` tokens of a slot's sequence."""
        lane = self._lanes[slot]
        self._keep(slot, length - lane.start + lane.opening if length > lane.start else 0)

    def share(self, source: int, slot: int, length: int) -> None:
        self.trim(slot, 0)

    def unread(self, reply: SlotContents, tail: int) -> int:
        """About how many tokens `read` would have to compute."""
        job = reply.job
        first = max(self._lanes[reply.slot].end, self._first_readable(reply))
        return max(0, min(len(job.tokens) - first, tail))

    def read(self, replies: list[SlotContents], tail: int) -> int:
        """Catch up, by at most about `tail` tokens for each. Returns how many were computed."""
        reach = min(self.context.capacity // len(replies), self.context.max_length) - MAX_GUESSES
        # What stays unread goes into one batch, with that of all the other replies.
        max_unread = min(_MAX_UNREAD, self.context.batch_size // len(replies))
        for reply in replies:
            self._align(reply, min(tail, reach // 2), reach)
        self._make_room(replies)
        computed = 0
        for reply in replies:
            lane, wanted = self._lanes[reply.slot], self._lanes[reply.slot].part_of(reply.job)
            while len(wanted) - len(lane.tokens) > max_unread:
                run = self._run(reply, wanted[len(lane.tokens) : -1][: self.context.batch_size])
                self.context.read(run)
                lane.tokens += run.tokens
                computed += len(run.tokens)
        return computed

    @abstractmethod
    def guesses(self, replies: list[SlotContents]) -> Generator[list[Guess]]:
        """Yields one more token for each reply at a time. Close it before any other call."""

    @abstractmethod
    def _run(self, reply: SlotContents, tokens: list[int]) -> DraftRun:
        """The run that adds these tokens to the reply's lane."""

    def _first_readable(self, reply: SlotContents) -> int:
        """A proposer sees no image, so it starts after the last one."""
        return reply.job.spans[-1].end if reply.job.spans else 0

    def _opening(self, job: Job) -> int:
        return 0

    def _first_guesses(self, replies: list[SlotContents]) -> tuple[list[DraftRun], list[Guess]]:
        lanes = [self._lanes[reply.slot] for reply in replies]
        runs = [
            self._run(reply, lane.part_of(reply.job)[len(lane.tokens) :])
            for reply, lane in zip(replies, lanes, strict=True)
        ]
        guesses = self.context.guess(runs)
        for lane, run in zip(lanes, runs, strict=True):
            lane.tokens += run.tokens
        return runs, guesses

    def _align(self, reply: SlotContents, tail: int, reach: int) -> None:
        """Drop a lane's wrong guesses, or start it afresh if it is far behind or too long."""
        job, lane, first = reply.job, self._lanes[reply.slot], self._first_readable(reply)
        wanted = lane.part_of(job)
        self._keep(reply.slot, min(common_prefix(lane.tokens, wanted), len(wanted) - 1))
        lane = self._lanes[reply.slot]
        is_far = len(job.tokens) - lane.end > tail + _OPENING
        if is_far or lane.end < first or len(wanted) > reach:
            self._keep(reply.slot, 0)
            start = max(first, len(job.tokens) - tail)
            self._lanes[reply.slot] = _Lane(min(start, self._opening(job)), start)

    def _make_room(self, replies: list[SlotContents]) -> None:
        own = {slot: len(self._lanes[slot].part_of(job)) + MAX_GUESSES for slot, job, *_ in replies}
        others = {
            slot: len(lane.tokens) for slot, lane in enumerate(self._lanes) if slot not in own
        }
        while others and sum(own.values()) + sum(others.values()) > self.context.capacity:
            self._keep(longest := max(others, key=others.__getitem__), 0)
            del others[longest]

    def _keep(self, slot: int, count: int) -> None:
        lane, context = self._lanes[slot], self.context
        if count and count >= len(lane.tokens):
            return
        rewind = Rewind(context.model.window, context.is_recurrent)
        if not rewind.allows(count, len(lane.tokens), context.kv.oldest_position(slot)):
            count = 0
        context.kv.trim(slot, count)
        del lane.tokens[count:]
        if not count:
            self._lanes[slot] = _Lane()


class DraftModel(ModelProposer):
    """A smaller model with the same vocabulary."""

    def share(self, source: int, slot: int, length: int) -> None:
        super().share(source, slot, length)
        lane = self._lanes[source]
        if lane.tokens and lane.start < length and not self.context.model.needs_checkpoints:
            tokens = lane.tokens[: length - lane.start + lane.opening]
            self.context.kv.share(source, slot, len(tokens))
            self._lanes[slot] = _Lane(lane.opening, lane.start, tokens)

    def guesses(self, replies: list[SlotContents]) -> Generator[list[Guess]]:
        context = self.context
        runs, guesses = self._first_guesses(replies)
        yield guesses
        twins = []
        if context.is_recurrent:  # A state cannot go back, so guesses are made in a copy of it.
            twins = [run.slot + len(self._lanes) for run in runs]
            for index, (run, twin) in enumerate(zip(runs, twins, strict=True)):
                context.kv.share(run.slot, twin, run.end)
                runs[index] = run._replace(slot=twin)
        try:
            while True:
                pairs = zip(runs, guesses, strict=True)
                runs = [DraftRun(run.slot, run.end, [guess.token]) for run, guess in pairs]
                guesses = context.guess(runs)
                for run in () if twins else runs:
                    self._lanes[run.slot].tokens += run.tokens
                yield guesses
        finally:
            for twin in twins:
                context.kv.trim(twin, 0)

    def _run(self, reply: SlotContents, tokens: list[int]) -> DraftRun:
        return DraftRun(reply.slot, len(self._lanes[reply.slot].tokens), tokens)

    def _opening(self, job: Job) -> int:
        return min(_OPENING, job.spans[0].start) if job.spans else _OPENING


class Heads(ModelProposer):
    """MTP heads, which read each token with the main model's hidden state for the one before."""

    def __init__(self, context: DraftContext) -> None:
        super().__init__(context)
        self._main: Context = context.main
        # For each slot, these are the latest hidden states, and the position of the first.
        self._hidden: list[tuple[int, list[Hidden]]] = [(0, []) for _ in self._lanes]

    def can_guess(self, reply: SlotContents) -> bool:
        """The main model has no hidden state yet for tokens that a grammar forced."""
        first, states = self._hidden[reply.slot]
        return reply.length == len(reply.job.tokens) - 1 and first < reply.length <= first + len(
            states
        )

    def note(self, slot: int, end: int, count: int, last_entry: int) -> None:
        count = min(count, _KEPT_HIDDEN)
        first, states = self._hidden[slot]
        is_joined = first <= end - count <= first + len(states)
        states = states[: end - count - first] if is_joined else []
        states = [*states, *self._main.hidden_states(last_entry, count)][-_KEPT_HIDDEN:]
        self._hidden[slot] = end - len(states), states

    def trim(self, slot: int, length: int) -> None:
        super().trim(slot, length)
        self._copy_hidden(slot, slot, length)

    def share(self, source: int, slot: int, length: int) -> None:
        super().share(source, slot, length)
        self._copy_hidden(source, slot, length)

    def guesses(self, replies: list[SlotContents]) -> Generator[list[Guess]]:
        runs, guesses = self._first_guesses(replies)
        try:
            while True:
                yield guesses
                runs = [
                    DraftRun(run.slot, run.end, [guess.token], guess.hidden)
                    for run, guess in zip(runs, guesses, strict=True)
                ]
                guesses = self.context.guess(runs)
        finally:  # Even a right guess is read again, with the main model's own hidden state.
            for reply in replies:
                self.context.kv.trim(reply.slot, len(self._lanes[reply.slot].tokens))

    def _run(self, reply: SlotContents, tokens: list[int]) -> DraftRun:
        lane, (first, states) = self._lanes[reply.slot], self._hidden[reply.slot]
        before = states[lane.end - 1 - first :][: len(tokens)]
        return DraftRun(reply.slot, len(lane.tokens), tokens, before)

    def _first_readable(self, reply: SlotContents) -> int:
        return max(super()._first_readable(reply), self._hidden[reply.slot][0] + 1)

    def _copy_hidden(self, source: int, slot: int, length: int) -> None:
        first, states = self._hidden[source]
        self._hidden[slot] = first, states[: max(0, length - first)]


class SharedHeads(Heads):
    """Gemma 4's heads attend to the main model's cache, so they have nothing to read."""

    def unread(self, reply: SlotContents, tail: int) -> int:
        return 0

    def read(self, replies: list[SlotContents], tail: int) -> int:
        return 0

    def guesses(self, replies: list[SlotContents]) -> Generator[list[Guess]]:
        runs = []
        for slot, job, length, _ in replies:
            first, states = self._hidden[slot]
            position = self._main.kv.position(slot, length)
            runs.append(DraftRun(slot, position, job.tokens[-1:], [states[length - 1 - first]]))
        while True:
            yield (guesses := self.context.guess(runs))
            runs = [  # Every guess is made at the position of the reply's last token.
                run._replace(tokens=[guess.token], hidden=guess.hidden)
                for run, guess in zip(runs, guesses, strict=True)
            ]


def proposer_for(context: DraftContext) -> ModelProposer:
    if context.shares_cache:
        return SharedHeads(context)
    return Heads(context) if context.is_heads else DraftModel(context)
