"""A KV cache of Python objects that fails wherever llama.cpp would fail, or be silently wrong."""

from dataclasses import dataclass

from puna.engine.batching import Batcher
from puna.engine.costs import StepCosts
from puna.engine.job import Job, Span
from puna.engine.kv_slots import Rewind, Share, Spill, common_prefix
from puna.engine.scheduler import WORTH_WAITING_FOR, Scheduler
from puna.engine.speculation.draft import Draft


@dataclass(frozen=True, eq=False)
class Cell:
    history: tuple[int, ...]  # every token that went into it
    adapters: tuple
    owner: str


def tile(image, length):
    """Its tokens. Those of an even image see each other, and need one batch."""
    return [(image, length, index) for index in range(length)]


def spans_of(prompt):
    starts = [i for i, token in enumerate(prompt) if isinstance(token, tuple) and not token[2]]
    return [Span(i, i + prompt[i][1], is_causal=bool(prompt[i][0] % 2)) for i in starts]


def is_inside_tile(history):
    """Whether more of a tile follows these tokens."""
    return bool(history) and isinstance(last := history[-1], tuple) and last[2] < last[1] - 1


def next_token(history):
    return hash(tuple(history)) % 3


def expected_tokens(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens


class FakeKv:
    def __init__(self, slots, capacity, rewind):
        self.sequences = [[] for _ in range(slots)]
        self.oldest = [0] * slots
        self.capacity = capacity
        self.rewind = rewind
        self.spilled = []
        self.undoable = {}  # After a run, a recurrent slot can be trimmed once, to one of these.

    @property
    def used(self):
        return len({cell for cells in self.sequences for cell in cells})

    def apply(self, edit):
        if isinstance(edit, Spill):
            edit = edit.contents
            assert not edit.job.is_ephemeral
            assert list(self.sequences[edit.slot][-1].history) == edit.job.tokens[: edit.length]
            self.spilled.append(edit.job)
            return
        source = edit.source if isinstance(edit, Share) else edit.slot
        if isinstance(edit, Share):
            assert not self.sequences[edit.slot], "seq_cp needs an empty target"
        cells = self.sequences[source]
        assert edit.length <= len(cells)
        assert not (edit.length and is_inside_tile(cells[edit.length - 1].history)), (
            "with M-RoPE, a tile's cells cannot be told apart"
        )
        if self.rewind.recurrent:
            undoable = () if isinstance(edit, Share) else self.undoable.pop(edit.slot, ())
            assert edit.length in (0, len(cells), *undoable), "a recurrent state cannot go back"
        self.sequences[edit.slot] = cells[: edit.length]
        self.oldest[edit.slot] = self.oldest[source] if edit.length else 0

    def compute(self, run, is_alone):
        """Gives the tokens that each of the run's logits depend on."""
        job, cells, window = run.job, self.sequences[run.slot], self.rewind.window
        assert run.position == len(cells), "positions must follow each other"
        if window:
            assert self.oldest[run.slot] <= max(0, run.position - window + 1), "the window is gone"
        assert all((cell.adapters, cell.owner) == (job.adapters, job.owner) for cell in cells)
        if self.rewind.can_take_back(len(run.tokens) - 1):
            self.undoable[run.slot] = range(run.position + 1, run.end)
        else:
            self.undoable[run.slot] = [run.position] if is_alone else []
        for token in run.tokens:
            cells.append(
                Cell((*(cells[-1].history if cells else ()), token), job.adapters, job.owner)
            )
        if window:
            settled = len(cells) - max(0, run.outputs - 1)
            self.oldest[run.slot] = max(self.oldest[run.slot], settled - window - 1)
        assert self.used <= self.capacity, "no room"
        return [cell.history for cell in cells[len(cells) - run.outputs :]]


class Rig:
    """The engine's loop, around a scheduler and a fake cache that may grow up to `ceiling`."""

    def __init__(
        self,
        *,
        slots=4,
        capacity=10_000,
        ceiling=0,
        batch_size=512,
        rewind=None,
        can_spill=True,
        costs=None,
    ):
        rewind = rewind or Rewind()
        self.max_outputs = max(slots, min(batch_size, 32))
        batcher = Batcher(
            batch_size=batch_size,
            max_outputs=self.max_outputs,
            costs=costs or StepCosts(),
            rewind=rewind,
        )
        self.scheduler = Scheduler(
            slots=slots, capacity=capacity, batcher=batcher, rewind=rewind, can_spill=can_spill
        )
        self.kv = FakeKv(slots, capacity, rewind)
        self.ceiling, self.batch_size = ceiling, batch_size
        self.lengths, self.outcomes, self.foresight = {}, {}, {}
        self.forced, self.scored = {}, {}
        self.computed = 0
        self.preempted = set()

    def submit(
        self,
        prompt,
        length=1,
        chunk_limit=512,
        cache_use="all",
        foresight=None,
        forced=0,
        scores_prompt=False,
        adapters=(),
        owner="",
    ):
        """With `foresight`, it offers drafts of which that many tokens are right.

        Each token that it samples is followed by `forced` more, as under a grammar.
        """
        job = Job(len(self.lengths), list(prompt), chunk_limit, cache_use, adapters=adapters)
        job.owner = owner
        job.spans = spans_of(prompt)
        scores_prompt = scores_prompt and not job.spans
        job.scores_prompt, self.forced[job], self.scored[job] = scores_prompt, forced, set()
        self.foresight[job] = foresight
        self.lengths[job] = length
        self.scheduler.add(job)
        return job

    def cancel(self, job, *, keep=True):
        if job not in self.outcomes:
            self.scheduler.remove(job, keep=keep)
            self.outcomes[job] = "cancelled"

    def step(self):
        self._sync()
        self.scheduler.admit(self.kv.oldest.__getitem__)
        before = set(self.scheduler.running)
        self._check_admission()
        plan = self.scheduler.schedule()
        self._note_preemptions(before)
        for edit in plan.edits:
            self.kv.apply(edit)
        if plan.demand:
            assert plan.demand.wanted > plan.demand.capacity == self.kv.capacity
            assert plan.demand.essential <= plan.demand.wanted
            cells = max(self.kv.capacity, min(plan.demand.wanted, self.ceiling))
            self.scheduler.capacity = self.kv.capacity = cells
        if plan.unschedulable:
            self.outcomes[plan.unschedulable] = "starved"
        for batch in plan.batches:
            self._run(batch)
            self._sync()
            self.kv.undoable.clear()
        self._check_the_books()
        self._encode_a_tile()
        return plan

    def drain(self, most_steps=20_000):
        for _ in range(most_steps):
            if not self.scheduler.has_work:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def _note_preemptions(self, before):
        self.preempted |= before - set(self.scheduler.running)

    def _check_admission(self):
        """The first job in the queue waits only for a slot, for room, or for a prefix."""
        waiting, running = self.scheduler.waiting, self.scheduler.running
        if not waiting or len(running) == len(self.kv.sequences) or self.preempted & set(waiting):
            return
        first = waiting[0]
        if not any(job.is_isolated for job in (first, *running)):
            shared = [common_prefix(first.tokens, job.tokens) for job in running]
            assert max(shared, default=0) >= WORTH_WAITING_FOR, "admission has stopped"

    def _encode_a_tile(self):
        for job in self.scheduler.running:
            span = job.span_at(self.scheduler.computed(job))
            if span and not span.is_encoded:
                span.is_encoded = True
                return

    def _run(self, batch):
        assert len({run.job.adapters for run in batch}) == 1
        (width,) = {len(run.tokens) for run in batch}
        assert 0 < width * len(batch) <= max(self.batch_size, len(self.kv.sequences))
        assert len({run.slot for run in batch}) == len(batch)
        assert sum(run.outputs for run in batch) <= self.max_outputs
        for run in batch:
            self._check_width(run, batch)
            histories = self.kv.compute(run, is_alone=len(batch) == 1)
            self.scheduler.advance(run)
            self.computed += width
            self.scored[run.job].update(map(len, histories))
            if run.end >= len(run.job.tokens):
                self._sample(run, histories)

    def _check_width(self, run, batch):
        job, span = run.job, run.job.span_at(run.position)
        assert all(isinstance(token, tuple) == bool(span) for token in run.tokens)
        if span:
            assert (span.is_encoded, run.end <= span.end, len(batch)) == (True, True, 1)
        if span and not span.is_causal:
            assert (run.position, run.end) == (span.start, span.end)
        else:
            assert len(run.tokens) <= job.chunk_limit or run.position >= job.prompt_length - 1

    def _sample(self, run, histories):
        job = run.job
        for history in histories:
            if list(history) == job.tokens:
                count = min(1 + self.forced[job], self.lengths[job] - job.generated)
                job.tokens[:] = expected_tokens(history, count)
        self.scheduler.drop_rejected_draft(run)
        left = self.lengths[job] - job.generated
        if not left:
            self.scheduler.remove(job)
            self.outcomes[job] = "done"
        elif (right := self.foresight[job]) is not None:
            guesses = expected_tokens(job.tokens, right)[len(job.tokens) :] + [9] * 8
            job.draft = Draft(guesses, [0.9] * len(guesses), min(8, left - 1))

    def _sync(self):
        for edit in self.scheduler.kv_slots.take_edits():
            self.kv.apply(edit)

    def _check_the_books(self):
        kv_slots = self.scheduler.kv_slots
        assert kv_slots.used == self.kv.used == kv_slots.cells_of(list(range(len(kv_slots.tokens))))
        held = [list(cells[-1].history) if cells else [] for cells in self.kv.sequences]
        assert kv_slots.tokens == held
