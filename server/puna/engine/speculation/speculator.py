"""Decides when a draft model or MTP heads are worth asking, and for how many tokens."""

import sys
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from statistics import median_low

from puna.engine.batching import Run
from puna.engine.job import Job
from puna.engine.kv_slots import Edit, Share, SlotContents, Trim
from puna.engine.speculation.draft import Acceptance, Draft
from puna.engine.speculation.policy import Policy
from puna.engine.speculation.proposers import MAX_GUESSES, ModelProposer, proposer_for
from puna.errors import PunaError
from puna.llama.context import Context
from puna.llama.draft_context import DraftContext, Guess
from puna.messages.sizes import Layout

# Guesses are classed by the proposer's own probability. One more class counts them all.
_CONFIDENCES = (0.2, 0.35, 0.5, 0.7, 0.9)
_PRIOR_CHANCES = (0.25, 0.4, 0.55, 0.7, 0.85, 0.97, 0.75)
_ANY = len(_PRIOR_CHANCES) - 1
# The last class starts and stops the guessing, so it must follow a reply quickly.
_PRIOR_WEIGHTS = (8, 8, 8, 8, 8, 8, 3)

# A lane that starts afresh reads the tokens that take this many steps' time, within these bounds.
_READING_STEPS, _MIN_TAIL, _MAX_TAIL = 4, 192, 1024
_MIN_HORIZON = 96  # A reply is expected to go on for this many tokens, or as many as it has.
_WIDE_READ = 32  # A read of this many tokens shows what each one costs.
_READS_PER_GUESS = 8  # This is assumed until it has been measured.
_SAMPLES = 7

# Where drafts do not pay, this share of the time goes to finding out whether that is still so.
_PROBING_SHARE = 0.02
_PROBE_LENGTH = 2


@dataclass(slots=True)
class _Record:
    """How the proposer has fared with the reply in one slot."""

    acceptance: Acceptance
    owner: str | None = None
    position: int = 0  # The guesses that are yet to be scored start here.
    guesses: deque[tuple[int, int]] = field(default_factory=deque)  # Each is a token and its class.


class Speculator:
    """Adds a proposer's guesses to the drafts of lookups. If it fails, only they are lost."""

    def __init__(self, policy: Policy, open_context: Callable[[], DraftContext | None]) -> None:
        self.failure = ""
        self._policy, self._costs = policy, policy.costs
        self._open_context = open_context
        self._proposer: ModelProposer | None = None
        self._acceptance = Acceptance(
            _PRIOR_CHANCES, _PRIOR_WEIGHTS
        )  # Each reply starts from this.
        self._records: dict[int, _Record] = {}
        self._guess_seconds: deque[float] = deque(maxlen=_SAMPLES)
        self._read_seconds: deque[float] = deque(maxlen=_SAMPLES)
        self._probing_credit = 0.0
        self._open()

    @property
    def context(self) -> DraftContext | None:
        return self._proposer.context if self._proposer else None

    def grow_main(self, main: Context, cells: int, layout: Layout | None) -> None:
        """Close a proposer meanwhile if it uses the main cache, or if the weights move."""
        context = self.context
        if context and (context.shares_cache or layout not in (None, main.model.layout)):
            self.close()
            # llama.cpp empties a cache when another context starts to share it.
            main.grow(cells, layout, while_empty=self._open)
        else:
            main.grow(cells, layout)

    def close(self) -> None:
        if context := self.context:
            self._proposer = None
            context.close()

    def follow(self, edit: Edit) -> None:
        """Other trims only drop wrong guesses, which the proposer sees for itself."""
        with self._guard():
            if self._proposer and isinstance(edit, Share):
                self._proposer.share(edit.source, edit.slot, edit.length)
                self._records[edit.slot] = self._records[edit.source]
            elif self._proposer and isinstance(edit, Trim) and not edit.length:
                self._proposer.trim(edit.slot, 0)

    def on_admit(self, slot: int, job: Job, computed: int) -> None:
        """A job inherits only as much as the main cache gave it, and nothing of another owner's."""
        if self._proposer:
            is_own = slot in self._records and self._records[slot].owner == job.owner
            self._records[slot] = _Record(
                Acceptance(self._acceptance.chances(), _PRIOR_WEIGHTS), job.owner
            )
            with self._guard():
                self._proposer.trim(slot, computed if is_own else 0)

    def note(self, run: Run, last_entry: int) -> None:
        """Call this while the outputs of the run's batch are valid."""
        if self._proposer and run.job.guess_limit != 0:
            is_masked = self._proposer.context.shares_cache
            with self._guard():
                if count := run.outputs if is_masked else len(run.tokens):
                    self._proposer.note(run.slot, run.end, count, last_entry)

    def improve_drafts(self, replies: list[SlotContents]) -> None:
        """`replies` are those that the next step will decode together."""
        if not (proposer := self._proposer):
            return
        for reply in replies:
            self._score(reply)
        limit = min(MAX_GUESSES, proposer.context.main.max_outputs // len(replies) - 1)
        limit = min(limit, *(reply.job.draft.room for reply in replies))
        caps = {
            reply: cap
            for reply in replies
            if (cap := _cap(reply.job, limit)) > 0 and proposer.can_guess(reply)
        }
        if caps:
            with self._guard():
                self._consider(proposer, replies, caps)

    def _consider(
        self, proposer: ModelProposer, replies: list[SlotContents], caps: dict[SlotContents, int]
    ) -> None:
        costs, crowd = self._costs, self._costs.of(len(caps)) / self._costs.of(1)
        single = costs.of(1) * proposer.context.share_of_step
        if self._guess_seconds:
            single = median_low(self._guess_seconds) / costs.unit_seconds
        per_token = single / _READS_PER_GUESS
        if self._read_seconds:
            per_token = median_low(self._read_seconds) / costs.unit_seconds
        tail = min(max(int(_READING_STEPS * costs.of(1) / per_token), _MIN_TAIL), _MAX_TAIL)
        reading = per_token * sum(proposer.unread(reply, tail) for reply in caps)
        horizon = min(min(job.left, max(_MIN_HORIZON, job.generated)) for _, job, *_ in replies)
        round_ = _Round(self._policy, replies, caps, single * crowd)
        rates = {reply: self._records[reply.slot].acceptance.chance(_ANY) for reply in caps}
        is_probe = not round_.should_go_on(rates, debt=reading / horizon)
        if is_probe:
            # A crowd is spared the probe, unless a good proposer would help it.
            if len(replies) > 1 and not round_.should_go_on(dict.fromkeys(caps, 0.9)):
                return
            self._probing_credit += _PROBING_SHARE * costs.of(len(replies))
            if self._probing_credit < reading + _PROBE_LENGTH * single * crowd:
                return
            self._probing_credit = 0
        self._read(proposer, list(caps), tail)
        for reply in caps:
            record = self._records[reply.slot]
            record.position, record.guesses = len(reply.job.tokens), deque()
        with closing(proposer.guesses(list(caps))) as guesses:
            while round_.length < (_PROBE_LENGTH if is_probe else 1) or round_.should_go_on(rates):
                started = time.perf_counter()
                pairs = zip(caps, next(guesses), strict=True)
                self._guess_seconds.append((time.perf_counter() - started) / crowd)
                round_.add({reply: self._weigh(reply, guess) for reply, guess in pairs})
        for reply, draft in zip(replies, round_.drafts(), strict=True):
            reply.job.draft = draft

    def _read(self, proposer: ModelProposer, replies: list[SlotContents], tail: int) -> None:
        started = time.perf_counter()
        if (count := proposer.read(replies, tail)) >= _WIDE_READ:
            self._read_seconds.append((time.perf_counter() - started) / count)

    def _weigh(self, reply: SlotContents, guess: Guess) -> tuple[int, float]:
        record, kind = self._records[reply.slot], bisect_right(_CONFIDENCES, guess.confidence)
        record.guesses.append((guess.token, kind))
        return guess.token, record.acceptance.chance(kind)

    def _score(self, reply: SlotContents) -> None:
        """Guesses are held against the reply's real tokens, whether or not they were verified."""
        record, tokens = self._records[reply.slot], reply.job.tokens
        while record.guesses and record.position < len(tokens):
            token, kind = record.guesses.popleft()
            is_hit = token == tokens[record.position]
            for acceptance in (record.acceptance, self._acceptance):
                acceptance.record(kind, is_hit)
                acceptance.record(_ANY, is_hit)
            record.position += 1
            if not is_hit:
                record.guesses.clear()

    def _open(self) -> None:
        with self._guard():
            if context := self._open_context():
                self._proposer = proposer_for(context)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except PunaError as error:
            self.close()
            self.failure = f"The model's draft is not used, so replies may be slower: {error}."
            print(self.failure, file=sys.stderr, flush=True)


class _Round:
    """The guesses for one step, which grow by a token for each reply at a time."""

    def __init__(
        self,
        policy: Policy,
        replies: list[SlotContents],
        caps: dict[SlotContents, int],
        guess_cost: float,
    ) -> None:
        self.length = 0
        self._policy, self._replies, self._caps = policy, replies, caps
        self._guess_cost = guess_cost
        self._guessed = {reply: Draft(room=reply.job.draft.room) for reply in replies}

    def add(self, guesses: dict[SlotContents, tuple[int, float]]) -> None:
        self.length += 1
        for reply, (token, chance) in guesses.items():
            if self.length <= self._caps[reply]:
                self._guessed[reply].tokens.append(token)
                self._guessed[reply].chances.append(chance)

    def drafts(self) -> list[Draft]:
        return [reply.job.draft.merged(self._guessed[reply]) for reply in self._replies]

    def should_go_on(self, rates: dict[SlotContents, float], debt: float = 0) -> bool:
        """Whether more guesses, right at these rates, would beat the drafts as they are.

        `debt` is a cost that each of the reply's tokens would have to bear.
        """
        made, most, cost = self.length, max(self._caps.values()), self._guess_cost
        if made >= most:
            return False
        drafts, hoped = self.drafts(), []
        for reply, draft in zip(self._replies, drafts, strict=True):
            more = [rates.get(reply, 0.0)] * (self._caps.get(reply, 0) - made)
            guessed = Draft(chances=self._guessed[reply].chances + more)
            # Of two drafts, the one that is likelier to have got so far counts at each length.
            survival = list(map(max, zip_longest(guessed.survival, draft.survival, fillvalue=0.0)))
            chances = [b / a if a else 0 for a, b in zip([1.0, *survival], survival, strict=False)]
            hoped.append(Draft(chances=chances, room=draft.room))
        now = self._policy.choose(drafts, drafts[0].room, overhead=lambda _: made * cost)
        best = self._policy.choose(hoped, most, overhead=lambda length: max(length, made) * cost)
        return best.length > made and 1 / best.speed + debt < 1 / now.speed


def _cap(job: Job, limit: int) -> int:
    return limit if job.guess_limit is None else min(limit, job.guess_limit)
